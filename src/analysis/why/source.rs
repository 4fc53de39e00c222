//! Several records and servers, asked as one.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use crossbeam_channel::unbounded;
use serde::Serialize;
use stepwatch_timing::{Digest, Found, Period, RecordError, RecordReader, RequestQuery, Unanswered};

use super::remote::Remote;
use super::{prometheus, time};
use crate::analysis::whatif::quote_best_changes;

/// Once a server has answered, the others get this long after the latest answer.
const STRAGGLER_TIMEOUT: Duration = Duration::from_secs(5);
/// Each has a connection, and a process may have only 1,024 files open, or 256 on macOS.
const MAX_CONCURRENT_SERVERS: usize = 200;
/// Each takes a core, and some megabytes.
const MAX_CONCURRENT_RECORDS: usize = 8;

#[derive(Default)]
pub struct Source {
    records: Vec<RecordReader>,
    record_paths: BTreeSet<PathBuf>,
    servers: Vec<Remote>,
    /// What was named, and could not even be opened.
    unopened: Vec<Unanswered>,
}

/// The object of `why ID --json`.
#[derive(Serialize)]
pub struct Answer {
    #[serde(flatten)]
    pub found: Found,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unanswered: Vec<Unanswered>,
}

impl Source {
    /// Each path is a record, one file of one, or a folder with a record in each subfolder.
    pub fn add_records(&mut self, paths: &[PathBuf]) {
        // A file is skipped if its folder has been added, so folders go first.
        let (folders, files): (Vec<_>, Vec<_>) = paths.iter().partition(|path| path.is_dir());
        for path in folders.into_iter().chain(files) {
            match self.add_record(path, paths.len() > 1 && path.is_dir()) {
                Err(RecordError::NotARecord(_)) if self.add_subfolders(path) => {}
                Err(error) => self.unopened.push(unanswered(path.display(), &error.into())),
                Ok(()) => {}
            }
        }
    }

    pub fn add_server(&mut self, url: &str, api_key: Option<&str>) {
        let server = Remote::new(url, api_key);
        if self.servers.iter().all(|known| known.url() != server.url()) {
            self.servers.push(server);
        }
    }

    /// Adds the stepwatch servers that the Prometheus at `url` scrapes. `api_key` is theirs, and does not go to it.
    pub fn add_prometheus(&mut self, url: &str, api_key: Option<&str>) {
        match prometheus::members(url) {
            Ok(members) => members.iter().for_each(|member| self.add_server(member, api_key)),
            Err(error) => self.unopened.push(unanswered(url, &error)),
        }
    }

    /// The latest request to arrive with this id, in any record or server.
    pub fn find(&self, id: &str, period: Period) -> Result<Answer> {
        let query = RequestQuery::new(id, period);
        let for_servers = query.clone();
        let answers = self.ask(|record| record.search(&query), move |server| server.search(&for_servers))?;
        let unanswered = answers.unanswered;
        if let Some(found) = Found::merge(answers.of_records.into_iter().chain(answers.of_servers).flatten()) {
            return Ok(Answer { found, unanswered });
        }
        let limit = match &unanswered[..] {
            [] if self.servers.is_empty() => "the record loses its oldest files at its limit".to_owned(),
            [] => "a server with no --record keeps only its latest 10,000, until it stops".to_owned(),
            _ => format!("it may be where there was no answer: {}", reasons(&unanswered)),
        };
        bail!("no request{} has the id {id}; {limit}", time::describe(period))
    }

    /// It fails only if nothing answered.
    pub fn digest(&self, period: Period) -> Result<Digest> {
        let answers = self.ask(|record| record.digest(period), move |server| server.digest(period))?;
        // One server can have two addresses, servers can share a record, and that record may have been named too.
        // A server knows its running requests better than its record does, so it wins a tie.
        let mut digests = answers.of_records;
        for digest in answers.of_servers {
            let id = |digest: &Digest| digest.sources.first().map(|source| source.id.clone());
            match digests.iter_mut().find(|known| id(known) == id(&digest)) {
                Some(known) if known.requests <= digest.requests => *known = digest,
                Some(_) => {}
                None => digests.push(digest),
            }
        }
        Digest::tell_namesakes_apart(&mut digests);
        let mut digest = Digest::merge(digests, period).without_like_steps();
        digest.unanswered = answers.unanswered;
        quote_best_changes(&self.records, &mut digest.incidents);
        Ok(digest)
    }

    /// All the records that were added. It fails if any could not be opened.
    pub fn records(&self) -> Result<&[RecordReader]> {
        ensure!(self.unopened.is_empty(), "{}", reasons(&self.unopened));
        Ok(&self.records)
    }

    /// With `is_one_of_many`, lines that name no engine get the folder's name.
    fn add_record(&mut self, path: &Path, is_one_of_many: bool) -> Result<(), RecordError> {
        let record = RecordReader::open(path)?;
        let real = fs::canonicalize(path).map_err(|cause| RecordError::Io { path: path.into(), cause })?;
        let is_in_known_folder =
            real.is_file() && real.parent().is_some_and(|folder| self.record_paths.contains(folder));
        let name = real.file_name().filter(|_| is_one_of_many).unwrap_or_default().to_string_lossy().into_owned();
        if !is_in_known_folder && self.record_paths.insert(real) {
            self.records.push(record.with_default_engine(&name));
        }
        Ok(())
    }

    /// Says whether any subfolder has a record, or may have one that cannot be read.
    fn add_subfolders(&mut self, folder: &Path) -> bool {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        // The root of a volume has this folder, which only root may read.
        let subfolders: BTreeSet<PathBuf> =
            entries.filter(|path| path.is_dir() && !path.ends_with("lost+found")).collect();
        let mut has_any = false;
        for path in subfolders {
            match self.add_record(&path, true) {
                Err(RecordError::NotARecord(_)) => continue,
                Err(error) => self.unopened.push(unanswered(path.display(), &error.into())),
                Ok(()) => {}
            }
            has_any = true;
        }
        has_any
    }

    /// Asks all of them at once, and fails if none answers.
    fn ask<T: Send + 'static>(
        &self,
        ask_record: impl Fn(&RecordReader) -> Result<T, RecordError> + Sync,
        ask_server: impl Fn(&Remote) -> Result<T> + Clone + Send + 'static,
    ) -> Result<Answers<T>> {
        let (of_records, of_servers) = std::thread::scope(|scope| {
            let servers = scope.spawn(move || ask_servers(&self.servers, ask_server));
            (read_records(&self.records, ask_record), servers.join().expect("asking does not panic"))
        });
        let mut failures = self.unopened.clone();
        let mut keep =
            |name: String, answer: Result<T>| answer.map_err(|error| failures.push(unanswered(name, &error))).ok();
        let paths = self.records.iter().map(|record| record.path().display().to_string());
        let of_records: Vec<T> = paths.zip(of_records).filter_map(|(path, answer)| keep(path, answer)).collect();
        let urls = self.servers.iter().map(|server| server.url().to_owned());
        let of_servers: Vec<T> = urls.zip(of_servers).filter_map(|(url, answer)| keep(url, answer)).collect();
        match &failures[..] {
            _ if !of_records.is_empty() || !of_servers.is_empty() => {
                Ok(Answers { of_records, of_servers, unanswered: failures })
            }
            [only] => bail!("{}", only.reason),
            all => bail!("none of the {} servers and records answered: {}", all.len(), reasons(all)),
        }
    }
}

/// Each list is in the order in which its members were added.
struct Answers<T> {
    of_records: Vec<T>,
    of_servers: Vec<T>,
    unanswered: Vec<Unanswered>,
}

fn read_records<T: Send>(
    records: &[RecordReader],
    read: impl Fn(&RecordReader) -> Result<T, RecordError> + Sync,
) -> Vec<Result<T>> {
    let per_thread = records.len().div_ceil(MAX_CONCURRENT_RECORDS).max(1);
    let read_all = |records: &[RecordReader]| Vec::from_iter(records.iter().map(|record| Ok(read(record)?)));
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(records.chunks(per_thread).map(|records| scope.spawn(|| read_all(records))));
        threads.into_iter().flat_map(|thread| thread.join().expect("reading does not panic")).collect()
    })
}

/// The thread of a server that is given up on is left to end at its own timeout.
fn ask_servers<T: Send + 'static>(
    servers: &[Remote],
    ask: impl Fn(&Remote) -> Result<T> + Clone + Send + 'static,
) -> Vec<Result<T>> {
    let (questions, waiting) = unbounded();
    servers.iter().cloned().enumerate().for_each(|server| questions.send(server).expect("the receiver is here"));
    let (replies, received) = unbounded();
    for _ in 0..servers.len().min(MAX_CONCURRENT_SERVERS) {
        let (waiting, replies, ask) = (waiting.clone(), replies.clone(), ask.clone());
        std::thread::spawn(move || {
            waiting.try_iter().try_for_each(|(position, server)| replies.send((position, ask(&server))).ok())
        });
    }
    drop(replies);

    let too_slow =
        |server: &Remote| Err(anyhow!("{} had not answered {STRAGGLER_TIMEOUT:?} after the others", server.url()));
    let mut answers: Vec<Result<T>> = servers.iter().map(too_slow).collect();
    let mut timeout = Duration::MAX;
    while let Ok((position, answer)) = received.recv_timeout(timeout) {
        if answer.is_ok() {
            timeout = STRAGGLER_TIMEOUT;
        }
        answers[position] = answer;
    }
    answers
}

fn unanswered(name: impl ToString, error: &anyhow::Error) -> Unanswered {
    Unanswered { url: name.to_string(), reason: format!("{error:#}") }
}

/// The first few, each of which names its server or record.
fn reasons(unanswered: &[Unanswered]) -> String {
    const SHOWN: usize = 3;
    let mut reasons: Vec<String> = unanswered.iter().take(SHOWN).map(|one| one.reason.clone()).collect();
    if unanswered.len() > SHOWN {
        reasons.push(format!("and {} more", unanswered.len() - SHOWN));
    }
    reasons.join("; ")
}
