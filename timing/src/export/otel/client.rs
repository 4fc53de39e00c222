//! HTTP for the OTLP exporter. It blocks, on the thread that the SDK keeps for exporting.

use std::fmt::Display;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use crate::sync::lock;

/// A collector that stays away is mentioned this often.
const BETWEEN_WARNINGS: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(super) struct Client {
    agent: Agent,
    warned: Mutex<Option<Instant>>,
}

impl Client {
    pub fn new(timeout: Duration) -> Self {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but aws-lc takes minutes to build")]
        let cryptography = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(cryptography.into());
        // A redirect would take the headers, which may hold a key, to another host.
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .timeout_global(Some(timeout))
            .http_status_as_error(false)
            .max_redirects(0);
        Self { agent: config.build().into(), warned: Mutex::default() }
    }

    fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, ureq::Error> {
        let (head, mut body) = self.agent.run(request.map(Vec::from))?.into_parts();
        Ok(Response::from_parts(head, body.read_to_vec()?.into()))
    }

    /// The exporter's own error leaves out the cause, so it is logged here.
    fn warn(&self, host: &str, problem: impl Display) {
        let mut warned = lock(&self.warned);
        if warned.is_none_or(|at| at.elapsed() >= BETWEEN_WARNINGS) {
            *warned = Some(Instant::now());
            tracing::warn!("cannot send spans to {host}: {problem}; stepwatch_spans_dropped_total counts those lost");
        }
    }
}

#[async_trait::async_trait]
impl HttpClient for Client {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        // What precedes an `@` is a password.
        let authority = request.uri().authority().map_or("", |authority| authority.as_str());
        let host = authority.rsplit('@').next().unwrap_or_default().to_owned();
        let response = self.send(request).inspect_err(|error| self.warn(&host, error))?;
        if !response.status().is_success() {
            self.warn(&host, format_args!("it answered {}", response.status()));
        }
        Ok(response)
    }
}
