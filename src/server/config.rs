//! The routes' settings.

use stepwatch_timing::Tier;

/// How the routes present the model, and who may use them.
#[derive(Clone)]
#[non_exhaustive]
pub struct ServerConfig {
    /// The name that `/v1/models` lists and answers carry.
    pub model_name: String,
    /// Where the model came from: its `root` in `/v1/models`. Requests may use either name.
    pub model_root: String,
    /// If set, `/v1` and `/debug` need `Authorization: Bearer` with this key.
    pub api_key: Option<String>,
    /// Further keys for `/v1`. A request with one is of its tier, whatever its `service_tier` and `priority` say.
    /// A tier that has a key is reached only with it, or with `api_key`.
    pub tier_keys: Vec<(Tier, String)>,
    /// The bytes that all requests together may hold in bodies and unread answers. 1 GiB by default.
    pub request_memory: usize,
}

impl ServerConfig {
    /// Serves under this name, with no key.
    pub fn new(model_name: impl Into<String>) -> Self {
        let model_name = model_name.into();
        Self {
            model_root: model_name.clone(),
            model_name,
            api_key: None,
            tier_keys: Vec::new(),
            request_memory: 1 << 30,
        }
    }
}
