//! One reporter's connection, from its hello to its close.

use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use subtle::ConstantTimeEq;

use super::parse::{self, MAX_HELLO, MAX_LINE, Refusal, ensure};
use super::peers::{Lease, Presence};
use super::registry::{Registry, SharedEngine};
use super::reorder::{REORDER_WINDOW, RemoteClock};
use crate::monitor::state::WATCHED_RANK_CAPACITY;
use crate::remote::protocol::{Answer, Hello, Message, ProcessMessage, Role, encode, report_key};
use crate::sync::lock;

pub(super) const HELLO_TIMEOUT: Duration = Duration::from_secs(5);
/// A machine that vanishes closes nothing.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(600);
/// A burst of this many reports waits for a collection, so that it does not overflow the channels.
const BURST: usize = WATCHED_RANK_CAPACITY / 2;
/// What a refused reporter has already sent is read for this long. Unread, it would reset the
/// connection, and the refusal could be lost.
const LINGER: Duration = Duration::from_millis(500);

/// What all connections share.
pub(super) struct WatcherState {
    pub api_key: Option<String>,
    pub registry: Mutex<Registry>,
}

/// A process whose hello was accepted.
struct Admission {
    role: Role,
    engine: SharedEngine,
    lease: Lease,
    clock: RemoteClock,
}

impl Admission {
    /// A reporter waits for the close, so that all that it sent can be read as soon as it has gone.
    fn finish(&self) {
        if !lock(&self.engine).is_caught_up() {
            std::thread::sleep(REORDER_WINDOW);
            lock(&self.engine).catch_up(Instant::now());
        }
    }
}

enum Ending {
    Refused(Refusal),
    Broken,
}

impl From<Refusal> for Ending {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<io::Error> for Ending {
    fn from(_: io::Error) -> Self {
        Self::Broken
    }
}

pub(super) struct Connection<'a> {
    state: &'a WatcherState,
    reader: BufReader<&'a TcpStream>,
    line: Vec<u8>,
}

impl<'a> Connection<'a> {
    /// Calls `admitted` once the hello is accepted. Gives the refusal, if it ends with one.
    pub fn serve(state: &'a WatcherState, stream: &'a TcpStream, admitted: impl FnOnce()) -> Option<Refusal> {
        let mut connection = Self { state, reader: BufReader::with_capacity(32 << 10, stream), line: Vec::new() };
        let ending = connection.handshake().and_then(|mut admission| {
            admitted();
            let ending = connection.take_reports(&mut admission);
            let presence = if ending.is_ok() { Presence::Left } else { Presence::Died };
            lock(&admission.engine).release(&admission.lease, presence, Instant::now());
            ending.map(|()| admission)
        });
        match ending {
            Ok(admission) => admission.finish(),
            Err(Ending::Broken) => {}
            Err(Ending::Refused(refusal)) => {
                // It may have gone already.
                let _ = connection.refuse(&refusal);
                return Some(refusal);
            }
        }
        None
    }

    fn handshake(&mut self) -> Result<Admission, Ending> {
        self.stream().set_write_timeout(Some(HELLO_TIMEOUT))?;
        self.stream().set_read_timeout(Some(SILENCE_TIMEOUT))?;
        parse::read_line(&mut self.reader, MAX_HELLO, &mut self.line)??;
        let now = Instant::now();
        let hello = parse::hello(&self.line)?;
        self.check_key(&hello)?;
        let (engine, lease) = lock(&self.state.registry).admit(&hello, now)?;
        Ok(Admission { role: hello.role, engine, lease, clock: RemoteClock::new(hello.now, now) })
    }

    fn check_key(&self, hello: &Hello) -> Result<(), Ending> {
        let is_local = self.stream().peer_addr()?.ip().to_canonical().is_loopback();
        let Some(key) = &self.state.api_key else {
            return Ok(ensure(is_local, || "reports from other machines need a watcher with --api-key".into())?);
        };
        let given = hello.key.as_deref().unwrap_or_default().trim();
        let is_given = |key: &str| bool::from(given.as_bytes().ct_eq(key.as_bytes()));
        let reason = || {
            if is_given(key) {
                "this reporter sent the API key itself, unencrypted; upgrade it, and change the key".into()
            } else {
                "the key is missing or wrong; set STEPWATCH_API_KEY to the watcher's".into()
            }
        };
        Ok(ensure(is_local || is_given(&report_key(key)), reason)?)
    }

    /// Returns `Ok` at `bye`.
    fn take_reports(&mut self, Admission { role, engine, lease, clock }: &mut Admission) -> Result<(), Ending> {
        let monitor = lock(engine).monitor.clone();
        self.answer(&Answer::Welcome {})?;
        let mut burst = 0;
        loop {
            parse::read_line(&mut self.reader, MAX_LINE, &mut self.line)??;
            let message = parse::message(&self.line, *role)?;
            let now = Instant::now();
            match message {
                Message::OfProcess(ProcessMessage::Bye {}) => return Ok(()),
                Message::OfProcess(ProcessMessage::Alive { now: reading, .. }) => clock.follow(reading, now),
                _ => burst += 1,
            }
            lock(engine).take(lease, clock, message, self.line.len(), now)?;
            if burst == BURST {
                monitor.collect_reports();
                burst = 0;
            }
        }
    }

    fn refuse(&mut self, Refusal(reason): &Refusal) -> io::Result<()> {
        self.answer(&Answer::Refused { reason: reason.clone() })?;
        self.stream().shutdown(Shutdown::Write)?;
        self.stream().set_read_timeout(Some(LINGER))?;
        let deadline = Instant::now() + LINGER;
        while self.reader.read(&mut [0; 16 << 10])? > 0 && Instant::now() < deadline {}
        Ok(())
    }

    fn answer(&self, answer: &Answer) -> io::Result<()> {
        let mut line = Vec::new();
        encode(answer, &mut line);
        self.stream().write_all(&line)
    }

    fn stream(&self) -> &'a TcpStream {
        self.reader.get_ref()
    }
}
