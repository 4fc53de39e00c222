//! A Hub on loopback that has the `qwen3_5` fixture as `acme/tiny`. Like the real one, it redirects
//! small files within itself and weights to a storage server.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, Method, Response};
use axum::routing::get;
use futures_util::{StreamExt, stream};
use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::sync::Notify;

use crate::process::{copy_of, stepwatch};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// What `refs/pr/1` stands for.
pub const PULL_REQUEST: &str = "fedcba9876543210fedcba9876543210fedcba98";
pub const LAST_SHARD: &str = "model.safetensors-00002-of-00002.safetensors";

/// What happens to one GET of the file in trouble.
#[derive(Clone, Copy)]
pub enum Fault {
    /// The connection closes after this many bytes.
    Breaks(usize),
    /// It goes silent after this many.
    Stalls(usize),
    /// It pauses after this many until `Script::resume` is notified, and then sends wrong bytes.
    PausesAndGoesWrong(usize),
    IgnoresRange,
    FlipsABit,
    SendsAnErrorPage,
    Refuses(u16),
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub name: String,
    pub is_download: bool,
    pub is_at_storage: bool,
    pub start: usize,
    pub authorization: Option<String>,
}

#[derive(Default)]
pub struct Script {
    pub files: PathBuf,
    pub main: &'static str,
    pub troubled_file: &'static str,
    pub faults: VecDeque<Fault>,
    /// Statuses, each with a header, that the next requests to the Hub get.
    pub refusals: VecDeque<(u16, &'static str, &'static str)>,
    /// Whether to answer as simple mirrors do: no redirects, no error codes and ETags of their own.
    pub is_mirror: bool,
    /// Whether a mirror's ETags are the Hub's digests.
    pub has_hub_etags: bool,
    pub has_no_file_list: bool,
    /// A file for which a proxy answers 404, and how many more times.
    pub hidden_file: (&'static str, usize),
    /// The size to state for weights, in place of their own.
    pub stated_size: Option<u64>,
    pub seen: Vec<Seen>,
    pub resume: Arc<Notify>,
    storage: String,
}

type SharedScript = Arc<Mutex<Script>>;

impl Script {
    fn note(&mut self, name: &str, headers: &HeaderMap, is_download: bool, is_at_storage: bool) {
        let authorization = headers.get("authorization").map(|value| value.to_str().unwrap().to_owned());
        let start = range_start(headers);
        self.seen.push(Seen { name: name.to_owned(), is_download, is_at_storage, start, authorization });
    }

    fn content(&mut self, name: &str, headers: &HeaderMap) -> Response<Body> {
        let fault = if name == self.troubled_file { self.faults.pop_front() } else { None };
        let mut bytes = std::fs::read(self.files.join(name)).unwrap();
        let size = bytes.len();
        let start = if matches!(fault, Some(Fault::IgnoresRange)) { 0 } else { range_start(headers) };
        if start >= size {
            return empty(416, &[]);
        }
        let mut response = Response::builder().header("content-length", size - start);
        if start > 0 {
            response = response.status(206).header("content-range", format!("bytes {start}-{}/{size}", size - 1));
        }
        bytes.drain(..start);
        let first = |count: usize| stream::iter([Ok(bytes[..count].to_vec())]);
        // Yielding makes the server flush what came before. A short sleep may be over before it is first polled.
        let cut = stream::once(tokio::task::yield_now()).map(|()| Err(std::io::Error::other("cut")));
        let body = match fault {
            None | Some(Fault::IgnoresRange) => Body::from(bytes),
            Some(Fault::Breaks(count)) => Body::from_stream(first(count).chain(cut)),
            Some(Fault::Stalls(count)) => Body::from_stream(first(count).chain(stream::pending())),
            Some(Fault::PausesAndGoesWrong(count)) => {
                let resume = Arc::clone(&self.resume);
                let wrong = vec![7; bytes.len() - count];
                let rest = stream::once(async move { resume.notified().await }).map(move |()| Ok(wrong.clone()));
                Body::from_stream(first(count).chain(rest))
            }
            Some(Fault::FlipsABit) => {
                *bytes.last_mut().unwrap() ^= 1;
                Body::from(bytes)
            }
            Some(Fault::SendsAnErrorPage) => return Response::new("<h1>Please sign in</h1>".into()),
            Some(Fault::Refuses(status)) => return empty(status, &[]),
        };
        response.body(body).unwrap()
    }
}

fn range_start(headers: &HeaderMap) -> usize {
    let Some(range) = headers.get("range") else { return 0 };
    range.to_str().unwrap().trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap()
}

fn empty(status: u16, headers: &[(&str, &str)]) -> Response<Body> {
    let response = headers.iter().fold(Response::builder(), |response, &(name, value)| response.header(name, value));
    response.status(status).body(Body::empty()).unwrap()
}

fn hex_digest(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn etag(name: &str, bytes: &[u8]) -> String {
    if name.ends_with(".safetensors") {
        return hex_digest(&SHA256, bytes);
    }
    hex_digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat())
}

async fn resolve(
    State(script): State<SharedScript>,
    Path((model, revision, name)): Path<(String, String, String)>,
    method: Method,
    headers: HeaderMap,
) -> Response<Body> {
    let mut script = script.lock().unwrap();
    let is_download = script.is_mirror && method == Method::GET;
    script.note(&name, &headers, is_download, false);
    if let Some((status, header, value)) = script.refusals.pop_front() {
        return empty(status, &[(header, value)]);
    }
    if name == script.hidden_file.0 && script.hidden_file.1 > 0 {
        script.hidden_file.1 -= 1;
        return empty(404, &[("content-type", "text/html")]);
    }
    let commit = match (model.as_str(), revision.as_str()) {
        ("tiny", "main") => script.main,
        ("tiny", COMMIT) => COMMIT,
        ("tiny", "refs/pr/1" | PULL_REQUEST) => PULL_REQUEST,
        ("tiny", _) => return empty(404, &[("x-error-code", "RevisionNotFound")]),
        ("renamed", _) => return empty(307, &[("location", &format!("/acme/tiny/resolve/{revision}/{name}"))]),
        ("gated", _) => return empty(401, &[("x-error-code", "GatedRepo")]),
        _ => return empty(401, &[("x-error-code", "RepoNotFound")]),
    };
    match std::fs::read(script.files.join(&name)) {
        Err(_) if script.is_mirror => empty(404, &[]),
        Err(_) => empty(404, &[("x-error-code", "EntryNotFound"), ("x-repo-commit", commit)]),
        Ok(_) if is_download => script.content(&name, &headers),
        Ok(bytes) if script.is_mirror => {
            let etag =
                if script.has_hub_etags { etag(&name, &bytes) } else { hex_digest(&SHA1_FOR_LEGACY_USE_ONLY, &bytes) };
            let etag = format!("W/\"{etag}\"");
            empty(200, &[("x-repo-commit", commit), ("etag", &etag), ("content-length", &bytes.len().to_string())])
        }
        Ok(bytes) => {
            let etag = format!("\"{}\"", etag(&name, &bytes));
            let response = Response::builder().header("x-repo-commit", commit).header("x-linked-etag", etag);
            let response = if name.ends_with(".safetensors") {
                let location = format!("{}/storage/{name}", script.storage);
                let size = script.stated_size.unwrap_or(bytes.len() as u64);
                response.status(302).header("x-linked-size", size).header("location", location)
            } else {
                response.status(307).header("location", format!("/small/{name}"))
            };
            response.body("Redirecting".into()).unwrap()
        }
    }
}

async fn file_list(State(script): State<SharedScript>) -> Response<Body> {
    let script = script.lock().unwrap();
    if script.has_no_file_list {
        return empty(404, &[]);
    }
    let files = std::fs::read_dir(&script.files).unwrap();
    let siblings: Vec<_> = files.map(|file| json!({"rfilename": file.unwrap().file_name().to_str()})).collect();
    Response::new(json!({"siblings": siblings}).to_string().into())
}

async fn content(
    State(script): State<SharedScript>,
    Path((place, name)): Path<(String, String)>,
    headers: HeaderMap,
) -> Response<Body> {
    let mut script = script.lock().unwrap();
    script.note(&name, &headers, true, place == "storage");
    script.content(&name, &headers)
}

/// The mock, and an empty `HF_HOME`.
pub struct Hub {
    pub address: SocketAddr,
    pub home: TempDir,
    pub files: TempDir,
    script: SharedScript,
    _runtime: Runtime,
}

impl Hub {
    pub fn start() -> Self {
        let runtime = Runtime::new().unwrap();
        let script = SharedScript::default();
        let app = Router::new()
            .route("/acme/{model}/resolve/{revision}/{*name}", get(resolve))
            .route("/api/models/acme/{model}/revision/{revision}", get(file_list))
            .route("/{place}/{name}", get(content))
            .with_state(Arc::clone(&script));
        let listen = || {
            let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
            let address = listener.local_addr().unwrap();
            runtime.spawn(axum::serve(listener, app.clone()).into_future());
            address
        };
        let files = copy_of("qwen3_5");
        *script.lock().unwrap() = Script {
            files: files.path().to_owned(),
            main: COMMIT,
            troubled_file: LAST_SHARD,
            storage: format!("http://{}", listen()),
            ..Script::default()
        };
        Self { address: listen(), home: TempDir::new().unwrap(), files, script, _runtime: runtime }
    }

    pub fn stepwatch(&self, command: &str, id: &str, flags: &str) -> Command {
        let mut binary = stepwatch(command, id, flags);
        binary.env_remove("HF_HUB_OFFLINE").env("HF_HOME", self.home.path());
        binary.env("HF_ENDPOINT", format!("http://{}", self.address));
        // So that a busy machine causes no retry.
        binary.envs([("HF_HUB_ETAG_TIMEOUT", "1e30"), ("HF_HUB_DOWNLOAD_TIMEOUT", "600")]);
        binary
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap()
    }

    pub fn take_requests(&self) -> Vec<Seen> {
        std::mem::take(&mut self.script().seen)
    }

    /// The offset of each download of this file so far.
    pub fn starts(&self, name: &str) -> Vec<usize> {
        self.script().seen.iter().filter(|seen| seen.is_download && seen.name == name).map(|seen| seen.start).collect()
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.files.path().join(name)).unwrap()
    }

    pub fn etag(&self, name: &str) -> String {
        etag(name, &self.bytes(name))
    }

    /// A path in the model's part of the cache.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--acme--tiny").join(path)
    }

    pub fn snapshot(&self, name: &str) -> PathBuf {
        self.cached(&format!("snapshots/{COMMIT}/{name}"))
    }

    /// The lengths of all partial files of this file.
    pub fn partial_lengths(&self, name: &str) -> Vec<u64> {
        let prefix = format!("{}.", self.etag(name));
        let blobs = std::fs::read_dir(self.cached("blobs")).into_iter().flatten().flatten();
        let partials = blobs.filter(|blob| blob.file_name().to_str().unwrap().starts_with(&prefix));
        partials.filter_map(|partial| Some(partial.metadata().ok()?.len())).collect()
    }

    pub fn lock(&self, name: &str) -> PathBuf {
        self.home.path().join(format!("hub/.locks/models--acme--tiny/{}.lock", self.etag(name)))
    }

    /// Where `huggingface_hub` and earlier versions keep the start of this file.
    pub fn partial(&self, name: &str) -> PathBuf {
        self.cached(&format!("blobs/{}.incomplete", self.etag(name)))
    }
}
