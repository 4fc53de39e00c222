//! Speculation as a server's users meet it, with the depths that the scheduler chooses.

use serde_json::{Value, json};

use crate::client::{COMPLETIONS, joined, wait_for};
use crate::process::{Server, assert_fails, fixture, stepwatch};

#[test]
fn by_default_an_answer_that_repeats_itself_is_drafted_and_streams_the_same() {
    let body = json!({"prompt": [1, 2, 3], "max_tokens": 600, "seed": 1, "logit_bias": {"70": 22}, "ignore_eos": true});
    let text = |server: &Server| joined(&server.stream(COMPLETIONS, &body).collect::<Vec<Value>>(), "/choices/0/text");
    let drafting =
        Server::listening(stepwatch("serve", fixture("qwen3_5"), "").env_remove("STEPWATCH_SPECULATE")).ready();
    assert_eq!(text(&drafting), text(&Server::start("qwen3_5", "")));
    drafting.wait_for_metric("generated_tokens_total", 600);
    wait_for("accepted drafts", || (drafting.metric("accepted_tokens_total") > 0.0).then_some(()));
}

#[test]
fn a_drafter_that_cannot_be_used_is_refused_by_its_flag() {
    for (command, flags, words) in [
        ("serve", "--speculate lookup --device cuda --precision bf16", "--speculate lookup needs --device cpu"),
        ("serve", "--speculate mtp", "draft head"),
        ("serve", "--speculate lookup --draft-model tests/fixtures/qwen3", "--draft-model"),
        ("bench", "--speculate lookup", "--speculate lookup"),
    ] {
        assert_fails(stepwatch(command, fixture("qwen3"), flags).env_remove("STEPWATCH_THREADS"), &[words]);
    }
}
