//! Drafts change no token, whoever makes them and whatever happens to the request.

use std::sync::Arc;
use std::time::Duration;

use stepwatch::backend::TokenMask;
use stepwatch::backend::cpu::{Cpu, CpuOptions, Guess, Speculate};
use stepwatch::monitor::RequestInfo;
use stepwatch::{Constraint, Engine, EngineConfig, Model, Request, Token};

use crate::cpu::cpu;
use crate::draft_head::with_draft_head;
use crate::reference::fixture;
use crate::{config, ids, metric};

const VOCAB: u32 = 512;
const LEN: usize = 40;

/// Allows a third of the tokens, which depends on every token so far. One mask in seven is late.
struct Thirds(u32);

impl Constraint for Thirds {
    fn allowed(&mut self) -> Result<Option<TokenMask>, String> {
        if self.0.is_multiple_of(7) {
            std::thread::sleep(Duration::from_millis(3));
        }
        Ok(Some(TokenMask::new([0x4924_9249 << (self.0 % 3); VOCAB as usize / 32])))
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.0 += token;
        Ok(())
    }
}

/// One request of each kind. Their prompts differ from the first token on.
fn requests() -> Vec<Request> {
    let kinds: [fn(&mut Request); 7] = [
        |request| request.sampling.temperature = 0.0,
        |request| request.sampling.top_p = 0.8,
        |request| request.sampling.repetition_penalty = 1.7,
        |request| (request.sampling.frequency_penalty, request.sampling.temperature) = (-2.0, 0.5),
        |request| request.constraint = Some(Box::new(Thirds(1))),
        |request| (request.stop_tokens, request.min_tokens) = ((0..VOCAB).step_by(3).collect(), 14),
        |request| {
            let mut count = 0;
            request.stop_when = Some(Box::new(move |_| {
                count += 1;
                count == 12
            }));
        },
    ];
    let request = |(adjust, first): (fn(&mut Request), u32)| {
        let mut request = Request::new((first..).step_by(5).take(13 + first as usize).collect(), LEN);
        request.seed = Some(first.into());
        request.sampling.temperature = 0.9;
        request.sampling.logprobs = Some(2);
        request.sampling.return_logits = true;
        adjust(&mut request);
        request
    };
    kinds.into_iter().zip(0..).map(request).collect()
}

fn answers(engine: &Engine) -> Vec<Vec<Token>> {
    let generations = engine.submit_all(requests()).unwrap().into_iter();
    let mut answers: Vec<Vec<Token>> = generations.map(|generation| generation.wait().unwrap()).collect();
    answers.iter_mut().flatten().for_each(|token| token.cached_tokens = 0);
    answers
}

fn plain_answers(name: &str, ranks: usize) -> Vec<Vec<Token>> {
    let cpu = cpu(name, |options| (options.ranks, options.speculate) = (ranks, Speculate::Off));
    answers(&Engine::start(cpu, config(|_| ())).unwrap())
}

fn at_depth(depth: usize, adjust: impl FnOnce(&mut EngineConfig)) -> EngineConfig {
    config(|config| {
        config.draft_depth = Some(depth);
        adjust(config);
    })
}

/// A drafter that knows `answers`, and adds `error(position)` to the token at each position.
fn knowing(answers: &[Vec<Token>], error: fn(usize) -> u32) -> Guess {
    let whole = |(request, answer): (Request, &Vec<Token>)| -> Vec<u32> {
        request.prompt.into_iter().chain(answer.iter().map(|token| token.id)).collect()
    };
    let sequences: Vec<Vec<u32>> = requests().into_iter().zip(answers).map(whole).collect();
    Guess(Arc::new(move |sequence, depth| {
        let known = &sequences[sequence[0] as usize];
        assert!(known.starts_with(sequence) || sequence.starts_with(known), "a drafter is given the true tokens");
        (sequence.len()..).take(depth).map(|at| (known.get(at).unwrap_or(&0) + error(at)) % VOCAB).collect()
    }))
}

fn at_random(position: usize) -> u32 {
    u32::from((position * 2_654_435_761) >> 8 & 3 == 0)
}

fn drafted_and_accepted(engine: &Engine) -> [f64; 2] {
    ["draft_tokens_total", "accepted_tokens_total"].map(|name| metric(engine, name))
}

#[test]
fn drafts_that_are_right_or_wrong_or_either_change_no_bit_of_any_kind_of_answer() {
    for (name, ranks) in [("llama", 1), ("qwen3_5", 1), ("qwen3_5_text", 2), ("qwen3_5_moe", 4)] {
        let plain = plain_answers(name, ranks);
        let run = |error| {
            let cpu = cpu(name, |options| options.ranks = ranks).guessing(knowing(&plain, error));
            let engine = Engine::start(cpu, at_depth(6, |_| ())).unwrap();
            assert!(answers(&engine) == plain, "{name}");
            drafted_and_accepted(&engine)
        };
        let tokens = plain.iter().map(Vec::len).sum::<usize>() as f64;
        let [right, wrong, either] = [run(|_| 0), run(|_| 1), run(at_random)];
        assert!(right[1] > 0.7 * tokens && right[1] < tokens, "{name}: {right:?} for {tokens} tokens");
        assert!(wrong[0] > 3.0 * tokens && wrong[1] == 0.0, "{name}: {wrong:?}");
        assert!(either[1] > 0.0 && either[1] < right[1], "{name}: {either:?}");
    }
}

#[test]
fn answers_stay_the_same_through_preemption_and_a_restart_and_every_page_comes_back() {
    for name in ["qwen3", "qwen3_5_text"] {
        let plain = plain_answers(name, 2);
        let cpu = cpu(name, |options| options.ranks = 2).guessing(knowing(&plain, at_random));
        let config = at_depth(15, |config| {
            config.kv_tokens = Some(160);
            config.faults = vec!["panic,rank=1,step=9".parse().unwrap()];
        });
        let engine = Engine::start(cpu, config).unwrap();
        assert!(answers(&engine) == plain, "{name}");
        assert!(metric(&engine, "preemptions_total") > 0.0 && metric(&engine, "rank_restarts_total") == 1.0);
        assert!(drafted_and_accepted(&engine)[1] > 0.0);
        crate::eventually(|| metric(&engine, "kv_cache_usage_ratio") == 0.0);
    }
}

#[test]
fn an_answer_that_came_from_drafts_is_cached_for_the_next_turn() {
    let plain = plain_answers("llama", 1);
    let next_turn = |engine: &Engine| {
        let answer = ids(engine.submit(requests().remove(0)).unwrap());
        let mut request = Request::new([requests().remove(0).prompt, answer].concat(), 1);
        request.sampling.return_logits = true;
        engine.submit(request).unwrap().wait().unwrap()
    };
    let drafting =
        Engine::start(cpu("llama", |_| ()).guessing(knowing(&plain, at_random)), at_depth(5, |_| ())).unwrap();
    let turn = next_turn(&drafting);
    assert_eq!(turn[0].cached_tokens, 48);
    assert!(turn == next_turn(&Engine::start(cpu("llama", |_| ()), at_depth(0, |_| ())).unwrap()));
}

/// The model drafts for itself in int8, so most drafts are right unless its caches hold the wrong tokens.
#[test]
fn a_draft_model_keeps_up_with_cached_prefixes_and_wrong_drafts_on_any_ranks() {
    for (name, ranks) in [("llama", 1), ("llama", 2), ("qwen3_5_text", 2)] {
        let draft_model = Some(Model::open(fixture(name)).unwrap());
        let silent = Guess(Arc::new(|_, _| Vec::new()));
        let cpu = cpu(name, |options| (options.ranks, options.draft_model) = (ranks, draft_model)).guessing(silent);
        let engine = Engine::start(cpu, at_depth(4, |_| ())).unwrap();
        let plain = plain_answers(name, ranks);
        assert!(answers(&engine) == plain && answers(&engine) == plain, "{name}");
        assert!(metric(&engine, "cached_prompt_tokens_total") > 0.0);

        let before = drafted_and_accepted(&engine);
        for len in [40, 70, 70] {
            ids(engine.submit(Request::new((100..).take(len).collect(), 60)).unwrap());
        }
        let after = drafted_and_accepted(&engine);
        let share = (after[1] - before[1]) / (after[0] - before[0]);
        assert!(share > 0.85 && after[1] - before[1] > 80.0, "{name}, {ranks} ranks: {before:?}, then {after:?}");
    }
}

#[test]
fn a_draft_head_is_used_by_default_and_shows_in_the_step_and_the_request() {
    let mut options = CpuOptions::default();
    options.ranks = 2;
    let model = Model::open(with_draft_head("qwen3_5_text").path()).unwrap();
    let engine = Engine::start(Cpu::new(model, options).unwrap(), at_depth(3, |_| ())).unwrap();
    assert!(answers(&engine) == plain_answers("qwen3_5_text", 2));

    let mut request = Request::new(vec![1, 2, 3], 9);
    request.info = RequestInfo::with_id("drafted").map(Arc::new);
    ids(engine.submit(request).unwrap());
    let record = engine.monitor().find_request("drafted").unwrap();
    let steps = engine.monitor().recent_steps(9 - 1 - record.accepted_tokens as usize);
    assert!(record.draft_tokens >= 7, "{record:?}");
    assert_eq!(steps.iter().map(|step| step.tokens - step.rows).sum::<usize>() as u64, record.draft_tokens);
    assert!(steps.iter().all(|step| step.critical_path.get("draft") > 0));
}

#[test]
fn a_drafter_that_cannot_work_is_refused_by_name() {
    let refusal = |name: &str, adjust: fn(&mut CpuOptions)| {
        let mut options = CpuOptions::default();
        adjust(&mut options);
        Cpu::new(Model::open(fixture(name)).unwrap(), options).unwrap_err().to_string()
    };
    assert!(refusal("llama", |options| options.speculate = Speculate::Mtp).contains("only Qwen3.5 has a draft head"));
    assert!(refusal("qwen3_5_text", |options| options.speculate = Speculate::Mtp).contains("have no draft head"));
    let other = refusal("llama", |options| options.draft_model = Model::random("benches/shapes/qwen3.5-0.8b").ok());
    assert!(other.contains("the same vocabulary"), "{other}");
}
