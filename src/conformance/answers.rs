//! The made-up requests, and comparing two sets of answers to them.

use std::collections::BTreeMap;

use crate::engine::{Engine, Request, Token};
use crate::random;

/// Odd lengths on both sides of a page. The one-token prompt shows stale state most clearly.
pub const PROMPT_LENS: [usize; 6] = [1, 2, 3, 15, 17, 43];
const OUTPUT_LEN: usize = 20;

/// By the prompt's length.
pub type Answers = BTreeMap<usize, Vec<Token>>;

/// The answers to all the prompts, submitted together.
pub fn answers(engine: &Engine) -> Result<Answers, String> {
    run(engine, PROMPT_LENS.map(|len| request(engine, len, OUTPUT_LEN)).into())
}

/// The answer to the longest prompt straight after it was read, when the smallest cache still has it.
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

fn relative_distance(expected: &[f32], got: &[f32]) -> f64 {
    let square = |value: f32| f64::from(value).powi(2);
    let error: f64 = expected.iter().zip(got).filter(|(a, b)| a != b).map(|(a, b)| square(a - b)).sum();
    let size: f64 = expected.iter().filter(|value| value.is_finite()).map(|&value| square(value)).sum();
    if expected.len() == got.len() { (error / size.max(f64::MIN_POSITIVE)).sqrt() } else { f64::INFINITY }
}
