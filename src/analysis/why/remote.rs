//! Asking a running server.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use stepwatch_timing::{Digest, Period, RequestRecord};
use ureq::Agent;
use ureq::http::StatusCode;
use ureq::tls::{RootCerts, TlsConfig};

const TIMEOUT: Duration = Duration::from_secs(30);
/// This asks for all the requests that a server keeps.
const ALL_REQUESTS: &str = "/debug/requests?last=10000";
/// This is several times the size of the answer to [`ALL_REQUESTS`].
const MAX_ANSWER_BYTES: u64 = 64 << 20;

pub struct Remote {
    agent: Agent,
    base: String,
    authorization: Option<String>,
}

impl Remote {
    /// `url` may lack its scheme, or end in `/v1` as the base URL of an OpenAI client does.
    pub fn new(url: &str, api_key: Option<&str>) -> Self {
        let url = url.trim().trim_end_matches('/').trim_end_matches("/v1");
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but aws-lc takes minutes to build")]
        let cryptography = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(cryptography.into());
        // The key goes to the address that was given and to no other.
        let config = Agent::config_builder().proxy(None).max_redirects(0);
        let config = config.tls_config(tls.build()).timeout_global(Some(TIMEOUT)).http_status_as_error(false);
        Self {
            agent: config.build().into(),
            base: if url.contains("://") { url.to_owned() } else { format!("http://{url}") },
            authorization: api_key.map(|key| format!("Bearer {}", key.trim())),
        }
    }

    pub fn find(&self, id: &str, period: Period) -> Result<Option<RequestRecord>> {
        let path = format!("/debug/requests/{}", utf8_percent_encode(id, NON_ALPHANUMERIC));
        if let Some(latest) = self.get(&path)?.filter(|latest| period.touches(latest)) {
            return Ok(Some(latest));
        }
        // An earlier request may have had the same id. This also tells a wrong URL from a wrong id.
        let requests: Vec<RequestRecord> = self.list(ALL_REQUESTS)?;
        let named = requests.into_iter().filter(|request| request.has_id(id) && period.touches(request));
        Ok(named.max_by_key(|request| request.arrived))
    }

    pub fn digest(&self, period: Period) -> Result<Digest> {
        Ok(Digest::new(&self.list(ALL_REQUESTS)?, self.list("/debug/events")?, period))
    }

    fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        let missing = || format!("{}{path} is not found; that is no stepwatch server, or an older one", self.base);
        self.get(path)?.with_context(missing)
    }

    /// Returns `None` for a 404.
    fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let base = &self.base;
        let mut request = self.agent.get(format!("{base}{path}"));
        if let Some(authorization) = &self.authorization {
            request = request.header("authorization", authorization);
        }
        let unreachable = || format!("cannot ask {base} (if the server is gone, try --record)");
        let mut response = request.call().with_context(unreachable)?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => return Ok(None),
            StatusCode::UNAUTHORIZED if self.authorization.is_some() => bail!("{base} refuses this --api-key"),
            StatusCode::UNAUTHORIZED => bail!("{base} wants a key; give --api-key, or set STEPWATCH_API_KEY"),
            status => bail!("{base}{path} answers {status}"),
        }
        let body = response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec().with_context(unreachable)?;
        serde_json::from_slice(&body)
            .map(Some)
            .with_context(|| format!("{base}{path} does not answer as stepwatch does"))
    }
}
