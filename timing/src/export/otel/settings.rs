//! The `OTEL_*` variables that the OpenTelemetry crates leave to their user.

use std::time::Duration;

use opentelemetry_otlp::OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT;

/// The specification's default.
const QUEUED_SPANS: usize = 2048;

#[derive(Debug, PartialEq)]
pub(super) struct Settings {
    pub timeout: Duration,
    pub queued_spans: usize,
}

impl Settings {
    /// `None` if the variables ask for no traces, and an error if they ask for what cannot be sent.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, String> {
        let get =
            |name: &str| variable(name).map(|value| value.trim().to_lowercase()).filter(|value| !value.is_empty());
        let otlp = |option: &str| {
            let names = [format!("OTEL_EXPORTER_OTLP_TRACES_{option}"), format!("OTEL_EXPORTER_OTLP_{option}")];
            names.into_iter().find_map(|name| get(&name).map(|value| (name, value)))
        };
        if get("OTEL_SDK_DISABLED").is_some_and(|disabled| disabled == "true") {
            return Ok(None);
        }
        match get("OTEL_TRACES_EXPORTER").as_deref() {
            Some("none") => return Ok(None),
            Some(exporters) if exporters.split(',').any(|exporter| exporter.trim() == "otlp") => {}
            Some(other) => return Err(format!("OTEL_TRACES_EXPORTER is {other:?}, and only otlp is supported")),
            None if otlp("ENDPOINT").is_none() => return Ok(None),
            None => {}
        }
        if let Some((name, protocol)) = otlp("PROTOCOL").filter(|(_, protocol)| protocol != "http/protobuf") {
            return Err(format!(
                "{name} is {protocol:?}, and only http/protobuf is supported; collectors usually take that on port 4318"
            ));
        }
        if let Some((name, _)) = otlp("ENDPOINT").filter(|(_, url)| !is_http(url)) {
            return Err(format!("{name} must start with http:// or https://"));
        }
        // As the specification has it, a number that cannot be used counts as unset.
        let positive = |text: String| text.parse::<u32>().ok().filter(|&number| number > 0);
        let timeout_ms = otlp("TIMEOUT").and_then(|(_, ms)| positive(ms));
        Ok(Some(Self {
            timeout: timeout_ms.map_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, |ms| Duration::from_millis(ms.into())),
            queued_spans: get("OTEL_BSP_MAX_QUEUE_SIZE").and_then(positive).map_or(QUEUED_SPANS, |size| size as usize),
        }))
    }
}

fn is_http(url: &str) -> bool {
    url.starts_with("http://") || url.starts_with("https://")
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDPOINT: &str = "EXPORTER_OTLP_ENDPOINT=http://collector:4318";

    /// The variables are named without their `OTEL_`.
    fn read(variables: &[&str]) -> Result<Option<Settings>, String> {
        Settings::read(|name| {
            variables.iter().find_map(|pair| format!("OTEL_{pair}").strip_prefix(&format!("{name}=")).map(Into::into))
        })
    }

    #[test]
    fn traces_are_on_only_with_an_endpoint_or_an_exporter_and_no_veto() {
        for (variables, is_on) in [
            (&[][..], false),
            (&["SERVICE_NAME=a", "EXPORTER_OTLP_PROTOCOL=grpc", "EXPORTER_OTLP_ENDPOINT="], false),
            (&[ENDPOINT], true),
            (&["EXPORTER_OTLP_TRACES_ENDPOINT=https://collector/spans"], true),
            (&["TRACES_EXPORTER=console, OTLP"], true),
            (&[ENDPOINT, "TRACES_EXPORTER=none"], false),
            (&[ENDPOINT, "SDK_DISABLED=TRUE"], false),
            (&[ENDPOINT, "SDK_DISABLED=false"], true),
            (&[ENDPOINT, "EXPORTER_OTLP_PROTOCOL=grpc", "EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf"], true),
        ] {
            assert_eq!(read(variables).unwrap().is_some(), is_on, "{variables:?}");
        }
    }

    #[test]
    fn what_cannot_be_sent_is_named() {
        for (variable, words) in [
            ("EXPORTER_OTLP_PROTOCOL=grpc", "OTEL_EXPORTER_OTLP_PROTOCOL is \"grpc\""),
            ("EXPORTER_OTLP_TRACES_PROTOCOL=http/json", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL is \"http/json\""),
            ("TRACES_EXPORTER=zipkin", "OTEL_TRACES_EXPORTER is \"zipkin\""),
            ("EXPORTER_OTLP_TRACES_ENDPOINT=collector:4318", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT must start"),
        ] {
            let message = read(&[ENDPOINT, variable]).unwrap_err();
            assert!(message.starts_with(words), "{message}");
        }
    }

    #[test]
    fn numbers_that_cannot_be_used_give_the_defaults() {
        let set = read(&[ENDPOINT, "EXPORTER_OTLP_TIMEOUT=250", "BSP_MAX_QUEUE_SIZE=8"]);
        assert_eq!(set, Ok(Some(Settings { timeout: Duration::from_millis(250), queued_spans: 8 })));
        let unusable = read(&[ENDPOINT, "EXPORTER_OTLP_TIMEOUT=5s", "BSP_MAX_QUEUE_SIZE=0"]);
        assert_eq!(unusable, Ok(Some(Settings { timeout: Duration::from_secs(10), queued_spans: 2048 })));
    }
}
