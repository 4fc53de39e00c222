//! Which files a model needs, and when the cache is enough.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::thread;

use indicatif::{MultiProgress, ProgressDrawTarget};

use super::cache::{Cache, is_commit, is_file_name};
use super::client::{Client, Metadata};
use super::error::{HubError, RetryPolicy};
use super::gguf::{choose, tags};
use super::lookup::Lookup;
use super::settings::HubSettings;
use super::transfer::Transfer;
use crate::model::{INDEX, SINGLE_FILE, weight_files};
use crate::{Model, ModelError};

/// The branch that is fetched when no revision is given.
#[doc(hidden)]
pub const DEFAULT_REVISION: &str = "main";

const CONFIG: &str = "config.json";

/// What transformers reads beside the config. A model may lack any of them.
const SIDE_FILES: [&str; 8] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "tokenizer.json",
];

/// Shards fetched at once, since one connection seldom fills a server's link.
const CONNECTIONS: usize = 4;

/// The Hub serves larger files only through its Xet protocol.
const MAX_FILE_BYTES: u64 = 50_000_000_000;

/// A model on the Hub, at one revision.
pub struct Repo {
    id: String,
    revision: String,
    cache: Cache,
    client: Client,
    lookup: Lookup,
    offline: bool,
    bars: MultiProgress,
}

impl Repo {
    /// `id` is written `owner/name`, and `revision` is a branch, a tag or a commit. It reads the
    /// `HF_*` variables, and makes no request.
    pub fn new(id: &str, revision: &str) -> Result<Self, ModelError> {
        let invalid = |cause: &str| ModelError::file(Path::new(id), cause);
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        if !id.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name)) {
            return Err(invalid("there is no such folder, and a Hub id is written owner/name"));
        }
        if !revision.split('/').all(is_file_name) {
            return Err(invalid(&format!("the revision {revision:?} is not a branch, a tag or a commit")));
        }
        let settings = HubSettings::from_env().map_err(|cause| invalid(&cause))?;
        let terminal = if settings.progress_bars { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        Ok(Self {
            id: id.to_owned(),
            revision: revision.to_owned(),
            cache: Cache::new(&settings.cache, id),
            lookup: Lookup::default(),
            offline: settings.offline,
            client: Client::new(id, settings),
            bars: MultiProgress::with_draw_target(terminal),
        })
    }

    /// As [`fetch`](super::fetch), at this revision.
    pub fn fetch(&self, ranks: usize) -> Result<PathBuf, ModelError> {
        if let Some(commit) = self.cached_commit() {
            match self.missing_weights(&commit).map(|names| names.into_iter().next()) {
                Ok(None) => return self.fetch_missing_side_files(&commit),
                Ok(Some(name)) if self.offline => return Err(self.error(&name, HubError::Offline)),
                Err(error) if self.offline => return Err(error),
                _ => {}
            }
        }
        let commit = self.fetch_small_files()?;
        Model::check_config(self.cache.snapshot(&commit), ranks)?;
        // As in transformers, one file wins over an index, which may be left from an earlier save.
        if !self.fetch_if_present(&commit, SINGLE_FILE)? {
            self.fetch_if_present(&commit, INDEX)?;
        }
        self.fetch_weights(&commit, self.missing_weights(&commit)?)?;
        self.publish(&commit)
    }

    /// As [`fetch`](Self::fetch), but only the config and the tokenizer, which is all that random weights need.
    #[doc(hidden)]
    pub fn fetch_without_weights(&self) -> Result<PathBuf, ModelError> {
        if let Some(commit) = self.cached_commit() {
            return self.fetch_missing_side_files(&commit);
        }
        let commit = self.fetch_small_files()?;
        self.fetch_if_present(&commit, INDEX)?;
        self.publish(&commit)
    }

    /// Fetches only the GGUF file that `tag` names, such as `Q4_K_M`, and gives its path.
    #[doc(hidden)]
    pub fn fetch_gguf(&self, tag: &str) -> Result<PathBuf, ModelError> {
        if let Some(commit) = self.cache.commit_of(&self.revision)
            && let Ok(names) = choose(&self.cache.file_names(&commit), tag)
            && names.iter().all(|name| self.cache.has(&commit, name))
        {
            return Ok(self.cache.snapshot(&commit).join(&names[0]));
        }
        let error = |cause: String| ModelError::file(Path::new(&format!("{}:{tag}", self.id)), cause);
        let list = || if self.offline { Err(HubError::Offline) } else { self.client.file_names(&self.revision) };
        let mut listed = RetryPolicy::Persistent.retry(tag, list).map_err(|failure| self.error(tag, failure))?;
        listed.retain(|name| name.split('/').all(is_file_name));
        let mut names = choose(&listed, tag).map_err(error)?;
        let first = names.remove(0);
        let fetched = self.fetch_and_pin(&self.revision, &first, RetryPolicy::Persistent);
        let commit = fetched.map_err(|failure| self.error(&first, failure))?;
        self.fetch_weights(&commit, names)?;
        Ok(self.publish(&commit)?.join(first))
    }

    fn cached_commit(&self) -> Option<String> {
        self.cache.commit_of(&self.revision).filter(|commit| self.cache.has(commit, CONFIG))
    }

    fn missing_weights(&self, commit: &str) -> Result<Vec<String>, ModelError> {
        let mut names = weight_files(&self.cache.snapshot(commit))?;
        names.retain(|name| !self.cache.has(commit, name));
        Ok(names)
    }

    /// Another program may have cached the weights and not the side files. Those come from the same commit. An outage
    /// of the Hub does not stop the model, but a proxy that hides one of its files does.
    fn fetch_missing_side_files(&self, commit: &str) -> Result<PathBuf, ModelError> {
        let is_settled = |name: &&str| self.cache.has(commit, name) || self.cache.is_marked_absent(commit, name);
        if self.offline || SIDE_FILES.iter().all(is_settled) {
            return Ok(self.cache.snapshot(commit));
        }
        let mut fetched = self.fetch_and_pin(commit, CONFIG, RetryPolicy::FailFast).map(drop);
        for name in SIDE_FILES {
            fetched = fetched.and_then(|()| self.fetch_optional(commit, name, RetryPolicy::FailFast).map(drop));
            if let Err(failure @ (HubError::FalseNotFound | HubError::Corrupt)) = fetched {
                return Err(self.error(name, failure));
            }
        }
        if let Err(error) = fetched {
            let unsettled: Vec<_> = SIDE_FILES.into_iter().filter(|name| !is_settled(name)).collect();
            tracing::warn!(%error, "using the cached model, without {} if it has them", unsettled.join(", "));
        }
        Ok(self.cache.snapshot(commit))
    }

    /// Gives the commit that the revision stands for. All files come from that commit, even if the
    /// model is updated meanwhile.
    fn fetch_small_files(&self) -> Result<String, ModelError> {
        let commit =
            self.fetch_and_pin(&self.revision, CONFIG, RetryPolicy::Persistent).map_err(|failure| match failure {
                HubError::NoSuchFile => self.error_of_missing(CONFIG, failure),
                _ => self.error(CONFIG, failure),
            })?;
        for name in SIDE_FILES {
            self.fetch_if_present(&commit, name)?;
        }
        Ok(commit)
    }

    /// Fetches a file and returns its commit. It asks the Hub even if the file is cached, to establish that the
    /// model exists before any later 404.
    fn fetch_and_pin(&self, revision: &str, name: &str, retry_policy: RetryPolicy) -> Result<String, HubError> {
        if self.offline {
            return Err(HubError::Offline);
        }
        let metadata = retry_policy.retry(name, || self.client.metadata(revision, name))?;
        let commit = metadata.commit.clone().ok_or(HubError::NotAHub("it has no X-Repo-Commit header"))?;
        if is_commit(revision) && commit != revision {
            return Err(HubError::NotAHub("it is for another commit than the one asked for"));
        }
        self.download(&commit, name, &metadata, retry_policy)?;
        Ok(commit)
    }

    /// As `fetch_optional`, for a model that cannot start until the answer is known.
    fn fetch_if_present(&self, commit: &str, name: &str) -> Result<bool, ModelError> {
        self.fetch_optional(commit, name, RetryPolicy::Persistent).map_err(|failure| self.error(name, failure))
    }

    /// Whether the model has this file.
    fn fetch_optional(&self, commit: &str, name: &str, retry_policy: RetryPolicy) -> Result<bool, HubError> {
        let is_cached = self.cache.has(commit, name);
        if is_cached || self.cache.is_marked_absent(commit, name) {
            return Ok(is_cached);
        }
        match retry_policy.retry(name, || self.lookup.metadata(&self.client, commit, name)) {
            Err(HubError::NoSuchFile) => {
                self.cache.mark_absent(commit, name);
                Ok(false)
            }
            Err(HubError::UnconfirmedNotFound) => {
                tracing::warn!(file = name, "going on without it: the mirror answers 404, and has no list of files");
                Ok(false)
            }
            metadata => self.download(commit, name, &metadata?, retry_policy).map(|()| true),
        }
    }

    fn fetch_weights(&self, commit: &str, names: Vec<String>) -> Result<(), ModelError> {
        let (sender, queue) = crossbeam_channel::unbounded();
        for name in names {
            sender.send(name).expect("the receiver is here");
        }
        let work = || {
            let fetched = queue.try_iter().try_for_each(|name| self.fetch_weight_file(commit, &name));
            // After a failure, the others finish the files that they have begun, and begin no more.
            queue.try_iter().for_each(drop);
            fetched
        };
        thread::scope(|scope| {
            let workers = [(); CONNECTIONS].map(|()| scope.spawn(work));
            workers.into_iter().try_for_each(|worker| worker.join().expect("a download does not panic"))
        })
    }

    fn fetch_weight_file(&self, commit: &str, name: &str) -> Result<(), ModelError> {
        let fetched = match RetryPolicy::Persistent.retry(name, || self.lookup.metadata(&self.client, commit, name)) {
            Err(HubError::NoSuchFile) => {
                return Err(
                    self.error_of_missing(name, "the model has no such file; weights must be safetensors or GGUF")
                );
            }
            metadata => metadata.and_then(|metadata| self.download(commit, name, &metadata, RetryPolicy::Persistent)),
        };
        fetched.map_err(|failure| self.error(name, failure))
    }

    fn download(
        &self,
        commit: &str,
        name: &str,
        metadata: &Metadata,
        retry_policy: RetryPolicy,
    ) -> Result<(), HubError> {
        if self.cache.has(commit, name) {
            return Ok(());
        }
        if let Some(size) = metadata.size.filter(|&size| size > MAX_FILE_BYTES) {
            let gigabytes = size as f64 / 1e9;
            return Err(HubError::TooLarge { gigabytes, id: self.id.clone(), commit: commit.to_owned() });
        }
        let transfer = Transfer { client: &self.client, bars: &self.bars, retry_policy, commit, name, metadata };
        self.cache.add(commit, name, &metadata.etag, |partial| transfer.complete(partial))?;
        self.cache.unmark_absent(commit, name);
        Ok(())
    }

    /// The revision moves to a commit only once that is usable, so a failed update spoils nothing.
    fn publish(&self, commit: &str) -> Result<PathBuf, ModelError> {
        let published = self.cache.set_commit_of(&self.revision, commit);
        published.map_err(|failure| ModelError::file(Path::new(&self.id), failure))?;
        Ok(self.cache.snapshot(commit))
    }

    /// A repository of GGUF files lacks a checkpoint's files, and its user has only left out which one to take.
    fn error_of_missing(&self, name: &str, cause: impl Display) -> ModelError {
        let tags = tags(&self.client.file_names(&self.revision).unwrap_or_default());
        if tags.is_empty() {
            return self.error(name, cause);
        }
        let advice = format!("for a GGUF file, put a colon after the id, and one of {}", tags.join(", "));
        self.error(name, format!("the model has no such file; {advice}"))
    }

    fn error(&self, name: &str, cause: impl Display) -> ModelError {
        let path = Path::new(&self.id).join(name);
        match self.revision.as_str() {
            DEFAULT_REVISION => ModelError::file(&path, cause),
            revision => ModelError::file(&path, format!("at revision {revision:?}: {cause}")),
        }
    }
}
