//! The error for settings that cannot work.

use stepwatch_timing::MonitorError;

/// A setting cannot work, by itself or on this machine.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct ConfigError {
    /// What is wrong.
    pub message: String,
    /// The fields of the config or options that would put it right, such as `kv_tokens`. There may be none.
    pub fields: Vec<&'static str>,
}

impl ConfigError {
    pub(crate) fn new(fields: &[&'static str], message: impl Into<String>) -> Self {
        Self { message: message.into(), fields: fields.to_vec() }
    }
}

impl From<MonitorError> for ConfigError {
    fn from(error: MonitorError) -> Self {
        let fields: &[_] = match error {
            MonitorError::DuplicateSlo(_) => &["slos"],
            MonitorError::RecordLimit(_) => &["record_limit"],
            MonitorError::Record { .. } => &["record"],
            MonitorError::HdrLog { .. } => &["hdr_log"],
            MonitorError::AccessLog { .. } => &["access_log"],
            _ => &[],
        };
        Self::new(fields, error.to_string())
    }
}

/// The end of the message for a failed allocation, with the fields that it tells the user to change.
#[derive(Clone, Copy)]
pub(crate) struct Advice<'a> {
    pub text: &'a str,
    pub fields: &'static [&'static str],
}

impl<'a> Advice<'a> {
    pub const fn new(text: &'a str, fields: &'static [&'static str]) -> Self {
        Self { text, fields }
    }
}
