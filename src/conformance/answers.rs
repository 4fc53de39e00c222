//! The made-up requests, and comparing two sets of answers to them.

use std::collections::BTreeMap;

use crate::backend::self_test::{norm, relative_distance};
use crate::engine::{Engine, Request, Token};
use crate::random;

/// Odd lengths on both sides of a page. The one-token prompt shows stale state most clearly.
pub const PROMPT_LENS: [usize; 6] = [1, 2, 3, 15, 17, 43];
const OUTPUT_LEN: usize = 20;

/// Each prompt's answer, keyed by the prompt's length.
pub type Answers = BTreeMap<usize, Vec<Token>>;

/// The answers to all the prompts, submitted together.
pub fn answers(engine: &Engine) -> Result<Answers, String> {
    run(engine, PROMPT_LENS.map(|len| request(engine, len, OUTPUT_LEN)).into())
}

/// The answer to the longest prompt straight after it was prefilled, when the smallest cache still has it.
pub fn repeated_answer(engine: &Engine) -> Result<Answers, String> {
    let len = PROMPT_LENS[PROMPT_LENS.len() - 1];
    run(engine, vec![request(engine, len, 1)])?;
    run(engine, vec![request(engine, len, OUTPUT_LEN)])
}

fn request(engine: &Engine, prompt_len: usize, output_len: usize) -> Request {
    let vocab = engine.info().map_or(1, |info| info.vocab_size) as u64;
    let prompt = (0..prompt_len).map(|index| (random::hash(prompt_len as u64, index as u64) % vocab) as u32);
    let mut request = Request::new(prompt.collect(), output_len);
    request.sampling.return_logits = true;
    request.sampling.logprobs = Some(0);
    request
}

fn run(engine: &Engine, requests: Vec<Request>) -> Result<Answers, String> {
    let lens: Vec<usize> = requests.iter().map(|request| request.prompt.len()).collect();
    let generations = engine.submit_all(requests).map_err(|error| error.to_string())?;
    let answers = generations.into_iter().map(|generation| generation.wait().map_err(|error| error.to_string()));
    lens.into_iter().zip(answers).map(|(len, answer)| Ok((len, answer?))).collect()
}

/// Holds each answer in `got` to the expected one for its prompt.
pub fn compare(expected: &Answers, got: &Answers, tolerance: f32) -> Result<(), String> {
    for (len, got) in got {
        for (index, (expected, got)) in expected[len].iter().zip(got).enumerate() {
            let place = format!("output {index} of the {len}-token prompt");
            let distance = expected.logits.as_ref().zip(got.logits.as_ref()).map(|(a, b)| relative_distance(a, b));
            match distance {
                Some(distance) if distance > f64::from(tolerance) || distance.is_nan() => {
                    return Err(format!("the logits of {place} are {distance:.1e} apart"));
                }
                _ if expected.id == got.id => {}
                // A near tie went the other way, so the rest cannot be compared.
                Some(distance) if distance > 0.0 => break,
                _ => return Err(format!("{place} is token {}, not {}", got.id, expected.id)),
            }
        }
    }
    Ok(())
}

/// Gives each prompt back with its `decoded` answer as one longer prompt, and holds the answer's prompt logprobs
/// to the logprobs that decoding gave. A backend that is not multi-position passes.
pub fn compare_prompt_logprobs(engine: &Engine, decoded: &Answers, tolerance: f32) -> Result<(), String> {
    if !engine.info().is_some_and(|info| info.ranks.iter().all(|rank| rank.multi_position)) {
        return Ok(());
    }
    let scoring = |(&len, answer): (&usize, &Vec<Token>)| {
        let mut request = request(engine, len, 0);
        request.prompt.extend(answer.iter().map(|token| token.id));
        request.prompt_logprobs = Some(0);
        request
    };
    let generations = engine.submit_all(decoded.iter().map(scoring).collect()).map_err(|error| error.to_string())?;
    for ((len, answer), mut generation) in decoded.iter().zip(generations) {
        let scores = generation.blocking_prompt_logprobs().map_err(|error| error.to_string())?;
        for (index, (token, scored)) in answer.iter().zip(&scores[len - 1..]).enumerate() {
            let place = format!("output {index} of the {len}-token prompt");
            let expected = token.logprobs.as_ref().ok_or_else(|| format!("{place} has no logprobs"))?.chosen;
            let got = scored.logprobs.chosen;
            // Logits that are within d = tolerance × ‖logits‖ move a token's logit by d at most, and the log of
            // the softmax's denominator by d too.
            let size = token.logits.as_deref().map_or(expected.abs().into(), norm);
            let is_near = f64::from((got - expected).abs()) <= 2.0 * f64::from(tolerance) * size;
            if !is_near {
                return Err(format!("{place} has the logprob {got} in a prompt, and {expected} when decoded"));
            }
        }
    }
    Ok(())
}
