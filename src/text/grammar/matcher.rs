//! llguidance's parser, with a budget in time and memory for each token.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};

use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::SimpleVob;
use llguidance::{CancellationHandle, TokenParser};

use crate::scheduler::MASK_TIMEOUT;
use crate::sync::lock;

/// These limit the average time of a mask, since a grammar could otherwise take nearly the timeout for every token. A
/// request's masks, over all its choices, may exceed `TIME_PER_MASK` each by at most `MAX_OVERRUN` in total.
const TIME_PER_MASK: Duration = Duration::from_millis(50);
const MAX_OVERRUN: Duration = Duration::from_secs(5);
/// llguidance counts the entries of its lexer, but not their hash tables or the copy that its specification keeps.
const BYTES_PER_LEXER_BYTE: usize = 5;
/// llguidance's errors can quote the whole grammar.
const MAX_ERROR_CHARS: usize = 600;
/// Words in the errors that llguidance gives at its own limits.
const LIMIT_ERRORS: [&str; 6] =
    ["Too many items", "Current row has", "too many expressions", "too many states", "fuel exhausted", "too big"];

/// Cancels a parser whose call outlasts [`MASK_TIMEOUT`]: llguidance limits the items of a mask, but not the work of
/// finding them, which an ambiguous grammar makes cubic. Its thread ends when the last copy is dropped.
#[derive(Clone)]
pub(super) struct MaskTimer(mpsc::Sender<(Instant, Weak<CancellationHandle>)>);

impl MaskTimer {
    pub fn start() -> std::io::Result<Self> {
        let (sender, calls) = mpsc::channel::<(Instant, Weak<CancellationHandle>)>();
        // Every call has the same timeout, so the deadlines arrive in order.
        std::thread::Builder::new().name("mask-timer".into()).spawn(move || {
            for (deadline, call) in calls {
                std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
                if let Some(unfinished) = call.upgrade() {
                    unfinished.cancel();
                }
            }
        })?;
        Ok(Self(sender))
    }

    /// The call counts as running until the result is dropped.
    fn watch(&self, parser: &mut TokenParser) -> Arc<CancellationHandle> {
        let call = Arc::new(parser.enable_cancellation());
        let _ = self.0.send((Instant::now() + MASK_TIMEOUT, Arc::downgrade(&call)));
        call
    }
}

pub(super) struct Matcher {
    parser: TokenParser,
    timer: MaskTimer,
    /// The lexer caches each state that it reaches, so it grows with the answer.
    max_bytes: usize,
    /// The copies share it, or many choices could hold their places in the batch for minutes.
    overrun: Arc<Mutex<Duration>>,
}

impl Matcher {
    pub fn new(mut parser: TokenParser, timer: MaskTimer, max_bytes: usize) -> Self {
        parser.start_without_prompt();
        Self { parser, timer, max_bytes, overrun: Arc::default() }
    }

    /// A copy whose parser shares no state and no lock with this one.
    pub fn deep_clone(&self) -> Self {
        Self {
            parser: self.parser.deep_clone(),
            timer: self.timer.clone(),
            overrun: Arc::clone(&self.overrun),
            ..*self
        }
    }

    /// An estimate of the memory that it holds.
    pub fn bytes(&self) -> usize {
        self.parser.parser.lexer_stats().num_bytes * BYTES_PER_LEXER_BYTE
    }

    /// The tokens that may come next. Once the grammar is complete, those are the ones that end an answer.
    pub fn mask(&mut self) -> Result<SimpleVob, String> {
        self.allow_time(TIME_PER_MASK);
        self.within_budget(|parser| {
            if parser.stopped() {
                return Ok(parser.token_env.tok_trie().eos_token_set());
            }
            parser.compute_mask().map_err(describe)
        })
    }

    pub fn consume(&mut self, tokens: &[u32]) -> Result<(), String> {
        self.within_budget(|parser| {
            for &token in tokens {
                parser.consume_token(token).map_err(describe)?;
            }
            parser.check_stop().map(drop).map_err(describe)
        })
    }

    fn allow_time(&self, allowed: Duration) {
        let mut overrun = lock(&self.overrun);
        *overrun = overrun.saturating_sub(allowed);
    }

    fn check_overrun(&self) -> Result<(), String> {
        if *lock(&self.overrun) > MAX_OVERRUN {
            return Err(format!(
                "the grammar is too complex or ambiguous: its tokens keep taking over {TIME_PER_MASK:?}"
            ));
        }
        Ok(())
    }

    fn within_budget<T>(&mut self, call: impl FnOnce(&mut TokenParser) -> Result<T, String>) -> Result<T, String> {
        let started = Instant::now();
        self.check_overrun()?;
        let running = self.timer.watch(&mut self.parser);
        let result = without_panic(|| call(&mut self.parser));
        if running.is_cancelled() {
            return Err(format!("the grammar is too complex or ambiguous: one token took over {MASK_TIMEOUT:?}"));
        }
        let value = result?;
        *lock(&self.overrun) += started.elapsed();
        self.check_overrun()?;
        if self.bytes() > self.max_bytes {
            let limit = self.max_bytes >> 10;
            return Err(format!("the grammar is too complex: it needs over {limit} KiB for each choice"));
        }
        Ok(value)
    }
}

/// llguidance asserts some of its limits, such as that on a grammar's symbols.
pub(super) fn without_panic<T>(call: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(|| Ok(call()))).map_err(describe)?
}

/// llguidance's error on one line, without its excerpt of the generated grammar or a backtrace.
pub(super) fn describe(error: impl std::fmt::Display) -> String {
    let error = error.to_string();
    let lines = error.lines().take_while(|line| *line != "<backtrace>").filter(|line| !line.contains(" | "));
    let message: String = lines.collect::<Vec<_>>().join(" ").chars().take(MAX_ERROR_CHARS).collect();
    if message.starts_with("NoExtension") {
        return "no text can satisfy the grammar".into();
    }
    if LIMIT_ERRORS.iter().any(|words| message.contains(words)) {
        return format!("the grammar is too complex or ambiguous: {message}");
    }
    message
}

#[cfg(test)]
mod tests {
    use llguidance::ParserFactory;
    use llguidance::api::TopLevelGrammar;
    use llguidance::toktrie::ApproximateTokEnv;

    use super::*;

    #[test]
    fn a_call_that_would_take_hours_is_cancelled() {
        let mut factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
        factory.quiet().limits_mut().max_items_in_row = usize::MAX;
        let parser = factory.create_parser(TopLevelGrammar::from_lark("start: s\ns: s s | /[ab]/".into())).unwrap();
        let mut matcher = Matcher::new(parser, MaskTimer::start().unwrap(), usize::MAX);
        let error = matcher.consume(&[u32::from(b'a'); 20_000]).unwrap_err();
        assert!(error.contains("one token took over 2s"), "{error}");
    }
}
