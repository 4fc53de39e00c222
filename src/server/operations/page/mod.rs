//! The live page, and the report that the same scripts draw. Each is one document, so that the page works wherever its
//! router is nested, and the report with no server at all.

/// What the documents may do: run their own script and style, and load nothing.
macro_rules! policy {
    () => {
        "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; form-action 'none'"
    };
}

macro_rules! style {
    () => {
        concat!("<style>\n", include_str!("style.css"), include_str!("history.css"), "</style>\n")
    };
}

/// The scripts that both documents have, and then the given ones. They share their top-level names.
macro_rules! script {
    ($($file:literal),+) => {
        concat!(
            "<script type=\"module\">\n",
            include_str!("draw.js"),
            include_str!("update.js"),
            include_str!("address.js"),
            include_str!("requests.js"),
            include_str!("timeline.js"),
            include_str!("incidents.js"),
            $(include_str!($file),)+
            "</script>\n",
        )
    };
}

/// The page may talk to its own server and to nothing else.
pub(super) const LIVE_PAGE_POLICY: &str = concat!(policy!(), "; connect-src 'self'");

pub(super) const LIVE_PAGE: &str = concat!(
    include_str!("head.html"),
    style!(),
    include_str!("header.html"),
    include_str!("live.html"),
    script!("api.js", "health.js", "fleet.js", "slos.js", "chart.js", "steps.js", "history.js", "search.js", "main.js"),
);

const REPORT: &str = concat!(
    include_str!("head.html"),
    "<meta http-equiv=\"Content-Security-Policy\" content=\"",
    policy!(),
    "\">\n",
    style!(),
    include_str!("header.html"),
    include_str!("report.html"),
    script!("report.js"),
);

/// A document that draws `report`, which is a `PeriodReport` of `types.d.ts`. A viewer that runs no scripts shows `text`.
#[doc(hidden)]
pub fn report_page(report: &serde_json::Value, text: &str) -> String {
    // In JSON a `<` can stand only inside a string, and without one nothing ends the element or opens a comment.
    let json = report.to_string().replace('<', "\\u003c");
    let text = text.replace('&', "&amp;").replace('<', "&lt;");
    format!("{REPORT}<pre id=\"plain\">{text}</pre>\n<script id=\"data\" type=\"application/json\">{json}</script>\n")
}
