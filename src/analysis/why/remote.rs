//! Asking a running server.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::{DeserializeOwned, IgnoredAny};
use stepwatch_timing::{Digest, Found, Period, RequestQuery};
use ureq::Agent;
use ureq::http::StatusCode;
use ureq::tls::{RootCerts, TlsConfig};

const TIMEOUT: Duration = Duration::from_secs(30);
/// This is many times the size of a digest, and holds some 30,000 of Prometheus's targets.
const MAX_ANSWER_BYTES: u64 = 64 << 20;

#[derive(Clone)]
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

    pub fn url(&self) -> &str {
        &self.base
    }

    pub fn search(&self, query: &RequestQuery) -> Result<Option<Found>> {
        let id = utf8_percent_encode(&query.id, NON_ALPHANUMERIC);
        let found: Option<Found> = self.get_json(&format!("/debug/requests/{id}{}", parameters(query.period)))?;
        // This tells a wrong URL from a wrong id.
        if found.is_none() && self.get_json::<IgnoredAny>("/debug/requests?last=0")?.is_none() {
            bail!("{}/debug/requests is not found; that is no stepwatch server", self.base);
        }
        Ok(found.filter(|found| query.period.touches(&found.request)))
    }

    pub fn digest(&self, period: Period) -> Result<Digest> {
        let base = &self.base;
        let missing = || {
            format!("{base}/debug/digest is not found; that is no stepwatch server, or an older one: read its --record")
        };
        let mut digest: Digest =
            self.get_json(&format!("/debug/digest{}", parameters(period)))?.with_context(missing)?;
        digest.sources.iter_mut().for_each(|source| source.name.clone_from(base));
        Ok(digest)
    }

    /// The status and the body.
    pub fn get(&self, path: &str) -> Result<(StatusCode, Vec<u8>), ureq::Error> {
        let mut request = self.agent.get(format!("{}{path}", self.base));
        if let Some(authorization) = &self.authorization {
            request = request.header("authorization", authorization);
        }
        let mut response = request.call()?;
        Ok((response.status(), response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec()?))
    }

    /// Returns `None` for a 404.
    fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let base = &self.base;
        let (status, body) =
            self.get(path).with_context(|| format!("cannot ask {base} (if the server is gone, try --record)"))?;
        match status {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => return Ok(None),
            StatusCode::UNAUTHORIZED if self.authorization.is_some() => bail!("{base} refuses this --api-key"),
            StatusCode::UNAUTHORIZED => bail!("{base} wants a key; give --api-key, or set STEPWATCH_API_KEY"),
            status => bail!("{base}{path} answers {status}"),
        }
        serde_json::from_slice(&body)
            .map(Some)
            .with_context(|| format!("{base}{path} does not answer as stepwatch does"))
    }
}

/// The query string, with its `?`.
fn parameters(period: Period) -> String {
    let bounds = [("since", period.since), ("until", period.until)];
    let pairs: Vec<String> = bounds.into_iter().filter_map(|(name, time)| Some(format!("{name}={}", time?))).collect();
    if pairs.is_empty() { String::new() } else { format!("?{}", pairs.join("&")) }
}
