//! The Hub's routes: which files a model has, what a file is, and its bytes.

use std::time::{Duration, SystemTime};

use hyper_util::client::proxy::matcher::Matcher;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::{Method, Request, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, BodyReader, Proxy};

use super::cache::is_file_name;
use super::error::HubError;
use super::settings::{self, HubSettings};

const MAX_REDIRECTS: usize = 10;
const MAX_FILE_LIST_BYTES: u64 = 16 << 20;
const ESCAPED_IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_SEGMENT.remove(b'/');

/// What the Hub says of a file.
pub(super) struct Metadata {
    pub commit: Option<String>,
    pub etag: String,
    pub size: Option<u64>,
    pub checksum: Option<Checksum>,
}

/// What kind of digest an ETag is.
#[derive(Clone, Copy)]
pub(super) enum Checksum {
    Sha256,
    /// Git's digest of a blob, as the Hub gives it, or the SHA-1 of the bytes alone, as some mirrors do.
    Sha1,
}

/// A file's bytes from `start` on.
pub(super) struct Content {
    pub start: u64,
    /// The size of the whole file.
    pub size: Option<u64>,
    pub bytes: BodyReader<'static>,
}

pub(super) struct Client {
    agent: Agent,
    proxies: Matcher,
    id: String,
    settings: HubSettings,
}

impl Client {
    pub fn new(id: &str, settings: HubSettings) -> Self {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but aws-lc takes minutes to build")]
        let cryptography = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(cryptography.into());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("stepwatch/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0);
        Self { agent: config.build().into(), proxies: Matcher::from_env(), id: id.to_owned(), settings }
    }

    pub fn metadata(&self, revision: &str, name: &str) -> Result<Metadata, HubError> {
        let response = self.follow(Method::HEAD, self.file_url(revision, name)?, 0)?;
        let etag = header(&response, "x-linked-etag").or(header(&response, "etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        let commit = header(&response, "x-repo-commit");
        if !is_file_name(etag) || !commit.is_none_or(is_file_name) {
            return Err(HubError::NotAHub("its ETag or commit is missing or malformed"));
        }
        let is_hex = etag.bytes().all(|digit| digit.is_ascii_hexdigit());
        let checksum = match etag.len() {
            64 if is_hex => Some(Checksum::Sha256),
            40 if is_hex => Some(Checksum::Sha1),
            _ => None,
        };
        // A redirect's own length is that of its message.
        let own_length = number(&response, "content-length").filter(|_| response.status().is_success());
        let size = number(&response, "x-linked-size").or(own_length.filter(|&length| length > 0));
        Ok(Metadata { commit: commit.map(str::to_owned), etag: etag.to_owned(), size, checksum })
    }

    /// The names of all files of a commit.
    pub fn file_names(&self, commit: &str) -> Result<Vec<String>, HubError> {
        #[derive(Deserialize)]
        struct ModelInfo {
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let commit = utf8_percent_encode(commit, ESCAPED_IN_SEGMENT);
        let url = self.url(&format!("api/models/{}/revision/{commit}", self.id))?;
        let body = self.follow(Method::GET, url, 0)?.into_body().into_with_config().limit(MAX_FILE_LIST_BYTES);
        let json = body.read_to_vec().map_err(|cause| HubError::Broken(cause.to_string()))?;
        let info: ModelInfo = serde_json::from_slice(&json).map_err(|_| HubError::NotAHub("it is no list of files"))?;
        Ok(info.siblings.into_iter().map(|sibling| sibling.rfilename).collect())
    }

    /// Asks for the bytes from `start` on, though a server may send them all. Each call begins at
    /// the Hub, because the signed links that it hands out expire.
    pub fn content(&self, commit: &str, name: &str, start: u64) -> Result<Content, HubError> {
        let response = match self.follow(Method::GET, self.file_url(commit, name)?, start) {
            Err(HubError::Status { status: StatusCode::RANGE_NOT_SATISFIABLE, .. }) if start > 0 => {
                return self.content(commit, name, 0);
            }
            // The Hub has just described this file.
            Err(HubError::UnconfirmedNotFound) => return Err(HubError::FalseNotFound),
            response => response?,
        };
        let (sent_start, size) = match response.status() {
            StatusCode::PARTIAL_CONTENT => header(&response, "content-range")
                .and_then(parse_content_range)
                .filter(|&(sent_start, _)| sent_start <= start)
                .ok_or(HubError::NotAHub("it holds another range than the one asked for"))?,
            _ => (0, number(&response, "content-length")),
        };
        Ok(Content { start: sent_start, size, bytes: response.into_body().into_reader() })
    }

    /// Follows redirects itself, since ureq would pass over the metadata that they carry, and would
    /// send the token to another port.
    fn follow(&self, method: Method, mut url: Uri, start: u64) -> Result<Response<Body>, HubError> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(&method, &url, start)?;
            if response.status().is_success() {
                return Ok(response);
            }
            let Some(location) = header(&response, "location").filter(|_| response.status().is_redirection()) else {
                return Err(refusal(&response));
            };
            let next = resolve(&url, location).ok_or(HubError::NotAHub("it redirects to a malformed URL"))?;
            let leads_to_storage = header(&response, "x-linked-etag").is_some()
                || (header(&response, "x-repo-commit").is_some() && origin(&next) != origin(&url));
            if method == Method::HEAD && leads_to_storage {
                return Ok(response);
            }
            url = next;
        }
        Err(HubError::NotAHub("it redirects in a circle"))
    }

    fn file_url(&self, revision: &str, name: &str) -> Result<Uri, HubError> {
        let revision = utf8_percent_encode(revision, ESCAPED_IN_SEGMENT);
        let name = utf8_percent_encode(name, ESCAPED_IN_PATH);
        self.url(&format!("{}/resolve/{revision}/{name}", self.id))
    }

    fn url(&self, path: &str) -> Result<Uri, HubError> {
        let url = format!("{}/{path}", self.settings.endpoint.to_string().trim_end_matches('/'));
        url.parse().map_err(|_| HubError::NoSuchFile)
    }

    fn send(&self, method: &Method, url: &Uri, start: u64) -> Result<Response<Body>, HubError> {
        let HubSettings { endpoint, authorization, metadata_timeout, download_timeout, .. } = &self.settings;
        let mut request = Request::builder().method(method).uri(url);
        if let Some(authorization) = authorization.as_ref().filter(|_| origin(url) == origin(endpoint)) {
            request = request.header("authorization", authorization);
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let request = request.body(()).expect("its parts are valid");
        let timeout = Some(if method == Method::HEAD { *metadata_timeout } else { *download_timeout });
        let request = self
            .agent
            .configure_request(request)
            .proxy(self.proxy(url).map_err(unreachable)?)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_write(timeout)
            .timeout_per_read(timeout);
        self.agent.run(request.build()).map_err(unreachable)
    }

    /// ureq's own choice ignores the URL's scheme, and subdomains and address ranges in `NO_PROXY`.
    fn proxy(&self, url: &Uri) -> Result<Option<Proxy>, ureq::Error> {
        let names = match url.scheme_str() {
            Some("https") => ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"],
            _ => ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"],
        };
        self.proxies.intercept(url).and(settings::text(&names)).map(|proxy| Proxy::new(&proxy)).transpose()
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn number(response: &Response<Body>, name: &str) -> Option<u64> {
    header(response, name)?.parse().ok()
}

/// The start and the total of `bytes 100-199/200`.
fn parse_content_range(range: &str) -> Option<(u64, Option<u64>)> {
    let (span, total) = range.strip_prefix("bytes ")?.split_once('/')?;
    Some((span.split_once('-')?.0.parse().ok()?, total.parse().ok()))
}

fn origin(url: &Uri) -> (Option<&str>, Option<String>, u16) {
    let default_port = if url.scheme_str() == Some("https") { 443 } else { 80 };
    (url.scheme_str(), url.host().map(str::to_lowercase), url.port_u16().unwrap_or(default_port))
}

fn resolve(base: &Uri, location: &str) -> Option<Uri> {
    let scheme = base.scheme_str()?;
    let authority = base.authority()?;
    let url = if location.starts_with("https://") || location.starts_with("http://") {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{authority}{location}")
    } else {
        format!("{scheme}://{authority}{}/{location}", base.path().rsplit_once('/')?.0)
    };
    url.parse().ok()
}

fn unreachable(error: ureq::Error) -> HubError {
    let tls_error = match &error {
        ureq::Error::Rustls(cause) => Some(cause),
        ureq::Error::Io(cause) => cause.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    match tls_error {
        // rustls reports a system with no root certificates as `General`.
        Some(cause @ (rustls::Error::InvalidCertificate(_) | rustls::Error::General(_))) => {
            HubError::Untrusted(cause.to_string())
        }
        _ => HubError::Unreachable(error.into_io().to_string()),
    }
}

fn refusal(response: &Response<Body>) -> HubError {
    let status = response.status();
    let message = header(response, "x-error-message");
    match (header(response, "x-error-code"), status) {
        (Some("GatedRepo"), _) => HubError::Gated,
        (Some("RevisionNotFound"), _) => HubError::NoSuchRevision,
        _ if message.is_some_and(|message| message.starts_with("Invalid credentials")) => HubError::BadToken,
        (Some("RepoNotFound"), _) | (_, StatusCode::UNAUTHORIZED) => HubError::NoSuchRepo,
        (Some("EntryNotFound"), _) => HubError::NoSuchFile,
        (_, StatusCode::NOT_FOUND) => HubError::UnconfirmedNotFound,
        _ => {
            let wait = requested_wait(response);
            let reason = message.map(|message| format!(": {message}"));
            let advice = wait.map(|wait| format!(" (it asks for a wait of {} s)", wait.as_secs()));
            HubError::Status { status, detail: [reason, advice].into_iter().flatten().collect(), wait }
        }
    }
}

/// From `Retry-After`, or from the Hub's `RateLimit: "resolvers";r=0;t=55`, whose `t` is the time
/// until more requests than `r` are allowed.
fn requested_wait(response: &Response<Body>) -> Option<Duration> {
    let until_date = || {
        let date = httpdate::parse_http_date(header(response, "retry-after")?).ok()?;
        date.duration_since(SystemTime::now()).ok()
    };
    let until_reset = || {
        let fields: Vec<_> = header(response, "ratelimit")?.split(';').map(str::trim).collect();
        let seconds = fields.iter().find_map(|field| field.strip_prefix("t=")?.parse().ok())?;
        fields.contains(&"r=0").then(|| Duration::from_secs(seconds))
    };
    number(response, "retry-after").map(Duration::from_secs).or_else(until_date).or_else(until_reset)
}
