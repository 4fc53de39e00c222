//! The `format`s that are enforced, each as a pattern. A pattern may leave out rare forms, but allows no wrong one.

use std::collections::HashMap;
use std::sync::LazyLock;

const HEX: &str = "[0-9a-fA-F]";
const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)";
const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
const LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
const ZOD_DURATION: &str =
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$";

static PATTERNS: LazyLock<HashMap<&str, String>> = LazyLock::new(|| {
    let host = format!(r"{LABEL}(\.{LABEL})*");
    let atom = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+";
    let uuid = |version: &str, variant: &str| {
        format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
    };
    let patterns = [
        ("date", date()),
        ("time", TIME.to_owned()),
        ("date-time", format!("{}[tT]{TIME}", date())),
        ("duration", duration()),
        ("email", format!(r"{atom}(\.{atom})*@{host}")),
        ("hostname", host),
        ("ipv4", ipv4()),
        ("ipv6", ipv6()),
        ("uuid", uuid(HEX, HEX)),
        ("uuid4", uuid("4", "[89abAB]")),
        ("uri", uri()),
    ];
    patterns.into_iter().map(|(name, pattern)| (name, format!("^({pattern})$"))).collect()
});

pub fn pattern(format: &str) -> Option<&'static str> {
    PATTERNS.get(format).map(String::as_str)
}

/// zod's pattern for a duration has lookaheads in its middle, and allows every duration that ours does.
pub fn enforceable(given: &str) -> &str {
    pattern("duration").filter(|_| given == ZOD_DURATION).unwrap_or(given)
}

fn date() -> String {
    let any_year = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
    let multiple_of_four = "(0[48]|[2468][048]|[13579][26])";
    let year = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])";
    format!(r"({year}-({any_year})|(\d\d{multiple_of_four}|{multiple_of_four}00)-02-29)")
}

fn duration() -> String {
    let time = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)";
    format!(r"P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({time})?|{time}|\d+W)")
}

fn ipv4() -> String {
    format!(r"{OCTET}(\.{OCTET}){{3}}")
}

/// Eight groups, or up to seven around one `::`. An IPv4 address may stand for the last two.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let up_to =
        |groups: usize| if groups == 0 { String::new() } else { format!("({group}(:{group}){{0,{}}})?", groups - 1) };
    let shortened = (0..=7).map(|before| format!("{}::{}", up_to(before), up_to(7 - before)));
    let with_ipv4 = format!("(::({group}:){{0,5}}|({group}:){{6}}){}", ipv4());
    Vec::from_iter(shortened.chain([format!("{group}(:{group}){{7}}"), with_ipv4])).join("|")
}

fn uri() -> String {
    let one_of = |more: &str| format!("([a-zA-Z0-9._~!$&'()*+,;={more}-]|%{HEX}{{2}})");
    let authority = format!(r"({}*@)?({}*|\[({})\])(:\d*)?", one_of(":"), one_of(""), ipv6());
    let segments = format!("(/{}*)*", one_of(":@"));
    let path = format!("//{authority}{segments}|/?({}+{segments})?", one_of(":@"));
    format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:({path})(\?{0}*)?(#{0}*)?", one_of(":@/?"))
}
