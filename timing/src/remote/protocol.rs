//! The lines of `docs/protocol.md` that open, keep up and close a connection. The rest are [`EngineEvent`]s.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::description::Settings;
use crate::events::EngineEvent;
use crate::health::Position;
use crate::measure::{Activity, GraphMode, LockstepReport, Sampling, null_as_default};
use crate::timestamp::clock_reading;

pub const VERSION: u64 = 1;
pub const MAX_SPANS: usize = 2_048;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Welcome {},
    Refused { reason: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Opening<H = Hello> {
    Hello(H),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub version: u64,
    pub role: Role,
    pub rank: Option<usize>,
    pub ranks: Option<usize>,
    pub instance: String,
    #[serde(with = "clock_reading")]
    pub now: Instant,
    pub engine: Option<String>,
    pub run: Option<String>,
    pub replica: Option<u32>,
    /// The [`report_key`].
    pub key: Option<String>,
    pub model: Option<String>,
    pub software: Option<String>,
    pub software_version: Option<String>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub settings: Settings,
    pub device: Option<String>,
    pub clock: Option<Clock>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Rank,
    Loop,
    Frontend,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Clock {
    Host,
    Device,
}

/// Any line after the first.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Message {
    OfProcess(ProcessMessage),
    Event(EngineEvent),
}

/// A message whose meaning depends on which process sent it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessMessage {
    Alive {
        #[serde(with = "clock_reading")]
        now: Instant,
        #[serde(default, deserialize_with = "null_as_default")]
        dropped: u32,
        position: Option<Position>,
        /// How long a frontend's event loop has not answered.
        #[serde(default, deserialize_with = "null_as_default")]
        blocked_ns: u64,
    },
    /// The whole engine has been told to stop.
    Stopping {},
    Bye {},
    Spans(Spans),
}

impl ProcessMessage {
    pub const NAMES: [&str; 4] = ["alive", "stopping", "bye", "spans"];
}

/// A rank's part of a step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spans {
    /// `None` for the dummy step of an idle replica.
    pub step: Option<u64>,
    #[serde(default)]
    pub spans: Vec<(Activity, u64)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampled: Option<Sampling>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub graph: Option<GraphMode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lockstep: Option<LockstepReport>,
}

/// What a reporter sends in place of the watcher's API key. The connection is not encrypted, and this opens no route.
pub fn report_key(api_key: &str) -> String {
    let digest = hmac_sha256::HMAC::mac("stepwatch report", api_key.trim());
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Appends `message` and its newline.
pub fn encode(message: &impl Serialize, lines: &mut Vec<u8>) {
    serde_json::to_writer(&mut *lines, message).expect("every key is a string");
    lines.push(b'\n');
}
