//! Which files a model needs, and when the cache is enough.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::thread;

use indicatif::{MultiProgress, ProgressDrawTarget};

use super::cache::{Cache, is_commit, is_file_name};
use super::client::{Client, Metadata};
use super::failure::{Failure, Patience};
use super::settings::Settings;
use super::transfer::Transfer;
use crate::{Model, ModelError};

/// The branch that is fetched when no revision is given.
pub const DEFAULT_REVISION: &str = "main";

const CONFIG: &str = "config.json";
const INDEX: &str = "model.safetensors.index.json";
const UNSHARDED: &str = "model.safetensors";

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

/// A model on the Hub, at one revision.
pub struct Repo {
    id: String,
    revision: String,
    cache: Cache,
    client: Client,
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
        let settings = Settings::from_env().map_err(|cause| invalid(&cause))?;
        let terminal = if settings.progress_bars { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        Ok(Self {
            id: id.to_owned(),
            revision: revision.to_owned(),
            cache: Cache::new(&settings.cache, id),
            client: Client::new(id, &settings),
            offline: settings.offline,
            bars: MultiProgress::with_draw_target(terminal),
        })
    }

    /// As [`fetch`](super::fetch), at this revision.
    pub fn fetch(&self, ranks: usize) -> Result<PathBuf, ModelError> {
        if let Some(commit) = self.cached_commit() {
            match self.missing_weights(&commit).map(|names| names.into_iter().next()) {
                Ok(None) => return Ok(self.top_up(&commit)),
                Ok(Some(name)) if self.offline => return Err(self.error(&name, Failure::Offline)),
                Err(error) if self.offline => return Err(error),
                _ => {}
            }
        }
        let commit = self.fetch_small_files(&self.revision, Patience::Full)?;
        Model::check_config(self.cache.snapshot(&commit), ranks)?;
        // As in transformers, one file wins over an index, which may be left from an earlier save.
        if !self.fetch_optional(&commit, UNSHARDED, Patience::Full)? {
            self.fetch_optional(&commit, INDEX, Patience::Full)?;
        }
        self.fetch_weights(&commit)?;
        self.publish(&commit)
    }

    /// As [`fetch_without_weights`](super::fetch_without_weights), at this revision.
    pub fn fetch_without_weights(&self) -> Result<PathBuf, ModelError> {
        if let Some(commit) = self.cached_commit() {
            return Ok(self.top_up(&commit));
        }
        let commit = self.fetch_small_files(&self.revision, Patience::Full)?;
        self.fetch_optional(&commit, INDEX, Patience::Full)?;
        self.publish(&commit)
    }

    fn cached_commit(&self) -> Option<String> {
        self.cache.commit_of(&self.revision).filter(|commit| self.cache.has(commit, CONFIG))
    }

    fn missing_weights(&self, commit: &str) -> Result<Vec<String>, ModelError> {
        let mut names = Model::weight_files(self.cache.snapshot(commit))?;
        names.retain(|name| !self.cache.has(commit, name));
        Ok(names)
    }

    /// Another program may have cached the weights and not the side files. Those come from the same
    /// commit, and the model starts without them if they cannot be had.
    fn top_up(&self, commit: &str) -> PathBuf {
        let is_settled = |name: &&str| self.cache.has(commit, name) || self.cache.is_marked_absent(commit, name);
        if !self.offline
            && !SIDE_FILES.iter().all(is_settled)
            && let Err(error) = self.fetch_small_files(commit, Patience::Brief)
        {
            let unsettled: Vec<_> = SIDE_FILES.into_iter().filter(|name| !is_settled(name)).collect();
            tracing::warn!(%error, "using the cached model, without {} if it has them", unsettled.join(", "));
        }
        self.cache.snapshot(commit)
    }

    /// Gives the commit that `revision` stands for. All files come from that commit, even if the
    /// model is updated meanwhile.
    fn fetch_small_files(&self, revision: &str, patience: Patience) -> Result<String, ModelError> {
        let fetch_config = || {
            // Asked even if it is cached: it shows that a later 404 is about the file, not the model.
            let metadata = self.metadata(revision, CONFIG, patience)?;
            let commit = metadata.commit.clone().ok_or(Failure::NotAHub("it has no X-Repo-Commit header"))?;
            if is_commit(revision) && commit != revision {
                return Err(Failure::NotAHub("it is for another commit than the one asked for"));
            }
            self.download(&commit, CONFIG, &metadata, patience)?;
            Ok(commit)
        };
        let commit = fetch_config().map_err(|failure| self.error(CONFIG, failure))?;
        for name in SIDE_FILES {
            self.fetch_optional(&commit, name, patience)?;
        }
        Ok(commit)
    }

    /// Whether the model has this file.
    fn fetch_optional(&self, commit: &str, name: &str, patience: Patience) -> Result<bool, ModelError> {
        let is_cached = self.cache.has(commit, name);
        if is_cached || self.cache.is_marked_absent(commit, name) {
            return Ok(is_cached);
        }
        let fetched = match self.metadata(commit, name, patience) {
            Err(Failure::NoSuchFile) => {
                self.cache.mark_absent(commit, name);
                return Ok(false);
            }
            metadata => metadata.and_then(|metadata| self.download(commit, name, &metadata, patience)),
        };
        fetched.map(|()| true).map_err(|failure| self.error(name, failure))
    }

    fn fetch_weights(&self, commit: &str) -> Result<(), ModelError> {
        let (sender, queue) = crossbeam_channel::unbounded();
        for name in self.missing_weights(commit)? {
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
        let fetched = match self.metadata(commit, name, Patience::Full) {
            Err(Failure::NoSuchFile) => {
                return Err(self.error(name, "the model has no such file; weights must be safetensors"));
            }
            metadata => metadata.and_then(|metadata| self.download(commit, name, &metadata, Patience::Full)),
        };
        fetched.map_err(|failure| self.error(name, failure))
    }

    fn metadata(&self, revision: &str, name: &str, patience: Patience) -> Result<Metadata, Failure> {
        if self.offline {
            return Err(Failure::Offline);
        }
        patience.retry(name, || self.client.metadata(revision, name))
    }

    fn download(&self, commit: &str, name: &str, metadata: &Metadata, patience: Patience) -> Result<(), Failure> {
        if self.cache.has(commit, name) {
            return Ok(());
        }
        let transfer = Transfer { client: &self.client, bars: &self.bars, patience, commit, name, metadata };
        self.cache.add(commit, name, &metadata.etag, |partial| transfer.complete(partial))
    }

    /// The revision moves to a commit only once that is usable, so a failed update spoils nothing.
    fn publish(&self, commit: &str) -> Result<PathBuf, ModelError> {
        let published = self.cache.set_commit_of(&self.revision, commit);
        published.map_err(|failure| ModelError::file(Path::new(&self.id), failure))?;
        Ok(self.cache.snapshot(commit))
    }

    fn error(&self, name: &str, cause: impl Display) -> ModelError {
        let path = Path::new(&self.id).join(name);
        match self.revision.as_str() {
            DEFAULT_REVISION => ModelError::file(&path, cause),
            revision => ModelError::file(&path, format!("at revision {revision:?}: {cause}")),
        }
    }
}
