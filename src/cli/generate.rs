//! `stepwatch generate`: one answer, and where its time went.

use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::Result;
use clap::Args;
use clap::builder::BoolishValueParser;
use serde_json::{Map, json};
use stepwatch::text::{Detokenizer, TextError, Tokenizer};
use stepwatch::{Engine, EngineConfig, Request};
use stepwatch_timing::StepKind;

use super::options::Options;
use crate::bench::breakdown::{Breakdown, StepLog};

#[derive(Args)]
pub struct Generate {
    /// A user's message, or for a model with no chat template the text to continue
    #[arg(required = true)]
    prompt: Vec<String>,

    /// The most tokens in the answer
    #[arg(long, env = "STEPWATCH_MAX_TOKENS", value_name = "N", default_value = "256")]
    max_tokens: NonZeroUsize,

    /// 0 always takes the likeliest token
    #[arg(long, env = "STEPWATCH_TEMPERATURE", value_name = "T", default_value = "0")]
    temperature: f32,

    /// Continue the text as it is, without the chat template
    #[arg(long, env = "STEPWATCH_RAW", value_parser = BoolishValueParser::new())]
    raw: bool,

    #[command(flatten)]
    options: Options,
}

impl Generate {
    pub fn run(self) -> Result<()> {
        let Options { source, hardware, engine: flags, speculation } = &self.options;
        let folder = source.path(hardware.ranks()?)?;
        let mut config = EngineConfig::default();
        config.max_batch = 1;
        config.prefix_cache = false;
        let mut devices = hardware.devices()?;
        let draft_vocabulary = speculation.apply(&mut devices, source)?;
        let opened = devices.open(source.model(&folder)?)?;
        let (tokenizer, engine) = std::thread::scope(|scope| {
            let tokenizer = scope.spawn(|| source.tokenizer(&folder));
            let engine = Engine::start(opened, flags.over(config));
            (tokenizer.join().expect("reading a tokenizer does not panic"), engine)
        });
        let tokenizer = tokenizer?;
        draft_vocabulary.check(&tokenizer)?;
        let engine = engine?;
        let info = engine.info().expect("a started engine is loaded");

        let mut request = Request::new(self.encode(&tokenizer, info.max_context)?, self.max_tokens.get());
        request.sampling.temperature = self.temperature;
        request.stop_tokens = tokenizer.stop_tokens().to_vec();
        let prompt_tokens = request.prompt.len();
        let started = Instant::now();
        let mut generation = engine.submit(request)?;

        let mut out = stdout().lock();
        let mut detokenizer = Detokenizer::new(&tokenizer);
        let mut log = StepLog::new(engine.monitor());
        let mut first_token = None;
        let mut generated: usize = 0;
        while let Some(token) = generation.blocking_next().transpose()? {
            first_token.get_or_insert_with(|| started.elapsed());
            generated += 1;
            log.count_token();
            if !tokenizer.stop_tokens().contains(&token.id) {
                write!(out, "{}", detokenizer.push(token.id))?;
                out.flush()?;
            }
        }
        writeln!(out, "{}\n", detokenizer.finish())?;

        let first_token = first_token.unwrap_or_default();
        writeln!(out, "{prompt_tokens} tokens in, {generated} out, the first after {first_token:.1?}")?;
        writeln!(out, "{} × {}", info.ranks.len(), info.ranks[0].device)?;
        engine.shutdown();
        let mut steps = log.take();
        steps.retain(|step| step.kind == StepKind::Decode);
        if !steps.is_empty() {
            let drafted: usize = steps.iter().map(|step| step.shape.draft_tokens).sum();
            if drafted > 0 {
                writeln!(out, "{} of {drafted} draft tokens accepted", (generated - 1).saturating_sub(steps.len()))?;
            }
            write!(out, "\n{}", Breakdown { steps: &steps, tokens: generated - 1 })?;
        }
        Ok(())
    }

    fn encode(&self, tokenizer: &Tokenizer, context: usize) -> Result<Vec<u32>, TextError> {
        let text = self.prompt.join(" ");
        if !self.raw {
            match tokenizer.encode_chat(&[json!({"role": "user", "content": text})], &Map::new(), context) {
                Err(TextError::NoTemplate) => {}
                chat => return chat,
            }
        }
        tokenizer.encode(&text, context)
    }
}
