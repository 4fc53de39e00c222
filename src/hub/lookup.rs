//! Whether a model has a file, when a 404 may be a mirror's or a proxy's and not the Hub's.

use std::collections::HashMap;
use std::sync::Mutex;

use super::client::{Client, Metadata};
use super::error::HubError;
use crate::sync::lock;

/// A file that no model has. Asking for it shows how an endpoint answers for an absent file.
const ABSENT_FILE: &str = "stepwatch-absent-file";

/// transformers saves this file with every tokenizer, and it names the chat template and the special tokens.
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// The evidence that an endpoint gives for whether a 404 means that a file is absent.
enum Evidence {
    /// The commit has these files.
    FileList(Vec<String>),
    /// It gives the Hub's error code for an absent file, so a 404 without that code is a proxy's.
    ErrorCodes,
    /// The endpoint is a mirror that gives neither a file list nor error codes.
    Nothing,
}

#[derive(Default)]
pub(super) struct Lookup {
    evidence_by_commit: Mutex<HashMap<String, Evidence>>,
}

impl Lookup {
    /// As `Client::metadata`, but `UnconfirmedNotFound` remains only where nothing can confirm or refute it.
    pub fn metadata(&self, client: &Client, commit: &str, name: &str) -> Result<Metadata, HubError> {
        match client.metadata(commit, name) {
            Err(HubError::UnconfirmedNotFound) => {}
            answer => return answer,
        }
        let mut evidence_by_commit = lock(&self.evidence_by_commit);
        if !evidence_by_commit.contains_key(commit) {
            evidence_by_commit.insert(commit.to_owned(), ask_for_evidence(client, commit)?);
        }
        Err(match &evidence_by_commit[commit] {
            Evidence::FileList(names) if names.iter().all(|listed| listed != name) => HubError::NoSuchFile,
            Evidence::Nothing if name != TOKENIZER_CONFIG => HubError::UnconfirmedNotFound,
            _ => HubError::FalseNotFound,
        })
    }
}

fn ask_for_evidence(client: &Client, commit: &str) -> Result<Evidence, HubError> {
    match client.file_names(commit) {
        Ok(names) if !names.is_empty() => return Ok(Evidence::FileList(names)),
        Err(failure) if failure.is_transient() => return Err(failure),
        _ => {}
    }
    match client.metadata(commit, ABSENT_FILE) {
        Err(HubError::NoSuchFile) => Ok(Evidence::ErrorCodes),
        Err(failure) if failure.is_transient() => Err(failure),
        _ => Ok(Evidence::Nothing),
    }
}
