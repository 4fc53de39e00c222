//! The `HF_*` variables, read as `huggingface_hub` reads them. An empty variable counts as unset.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use ureq::http::{HeaderValue, Uri};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// People write huge timeouts to mean none, and those would overflow a deadline.
const MAX_TIMEOUT_SECONDS: f64 = 86_400.0;

pub(super) struct HubSettings {
    pub cache: PathBuf,
    pub endpoint: Uri,
    pub authorization: Option<HeaderValue>,
    pub offline: bool,
    pub progress_bars: bool,
    /// How long the Hub may be silent when asked about a file.
    pub metadata_timeout: Duration,
    /// How long it may be silent during a download.
    pub download_timeout: Duration,
}

impl HubSettings {
    /// An error names the variable at fault.
    pub fn from_env() -> Result<Self, String> {
        let user_cache = || path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| user_home().join(".cache"));
        let home = path(&["HF_HOME"]).unwrap_or_else(|| user_cache().join("huggingface"));
        Ok(Self {
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home.join("hub")),
            endpoint: endpoint()?,
            authorization: authorization(path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home.join("token")))?,
            offline: switch(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            progress_bars: !switch(&["HF_HUB_DISABLE_PROGRESS_BARS"]),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }
}

/// The first of these variables that is set.
pub(super) fn text(names: &[&str]) -> Option<String> {
    let values = names.iter().filter_map(|name| env::var(name).ok());
    values.map(|value| value.trim().to_owned()).find(|value| !value.is_empty())
}

fn switch(names: &[&str]) -> bool {
    text(names).is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

/// Expands `~` and `$NAME`, since no shell has done so in a manifest or an `.env` file.
fn path(names: &[&str]) -> Option<PathBuf> {
    let value = names.iter().filter_map(env::var_os).find(|value| !value.is_empty())?;
    let Some(text) = value.to_str() else { return Some(value.into()) };
    let home = || user_home().into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(text, home, |name| env::var(name).ok()).into_owned().into())
}

/// A container's user may have no home.
fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_else(env::temp_dir)
}

fn endpoint() -> Result<Uri, String> {
    let url = text(&["HF_ENDPOINT"]).unwrap_or_else(|| DEFAULT_ENDPOINT.to_owned());
    let is_web = |uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https"));
    url.parse()
        .ok()
        .filter(is_web)
        .ok_or_else(|| "HF_ENDPOINT must be a URL that starts with https:// or http://".into())
}

fn authorization(token_file: PathBuf) -> Result<Option<HeaderValue>, String> {
    if switch(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return Ok(None);
    }
    let stored = || std::fs::read_to_string(&token_file).ok().filter(|token| !token.trim().is_empty());
    let Some(token) = text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(stored) else { return Ok(None) };
    let mut header = HeaderValue::try_from(format!("Bearer {}", token.trim()))
        .map_err(|_| format!("the token in HF_TOKEN or {} holds a control character", token_file.display()))?;
    header.set_sensitive(true);
    Ok(Some(header))
}

fn timeout(name: &str) -> Result<Duration, String> {
    let Some(value) = text(&[name]) else { return Ok(DEFAULT_TIMEOUT) };
    match value.parse::<f64>() {
        Ok(0.0) => Ok(DEFAULT_TIMEOUT),
        Ok(seconds) if seconds > 0.0 => Ok(Duration::from_secs_f64(seconds.min(MAX_TIMEOUT_SECONDS))),
        _ => Err(format!("{name} must be a number of seconds, not {value:?}")),
    }
}
