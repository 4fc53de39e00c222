//! `generate` and `bench`.

use serde_json::{Value, json};

use crate::process::{assert_fails, fixture, output_of, reference, stepwatch};

/// The milliseconds in a row of the table.
fn row(table: &str, name: &str) -> Option<f64> {
    let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    Some(rows.find(|cells| cells.len() > 2 && cells[0] == name && cells[2].ends_with('%'))?[1].parse().unwrap())
}

fn bench(flags: &str) -> Vec<Value> {
    serde_json::from_str(&output_of(&mut stepwatch("bench", fixture("qwen3_5"), &format!("--json {flags}")))).unwrap()
}

#[test]
fn generate_prints_the_answer_and_then_a_table_that_shows_a_slow_phase() {
    let case = reference("qwen3_5", "chat");
    let flags = "--raw --max-tokens 32 --tp 2 --inject slow,rank=1,phase=mlp,us=1000";
    let output = output_of(stepwatch("generate", fixture("qwen3_5"), flags).arg(case["prompt_text"].as_str().unwrap()));
    let table = output.strip_prefix(case["text"].as_str().unwrap()).expect(&output);
    assert!(table.contains("31 decode steps"), "{table}");
    assert!(row(table, "mlp").unwrap() >= 8.0, "eight layers were each 1 ms slower: {table}");
    for name in ["step", "forward", "full_attn", "linear_attn", "delta_recurrent", "nccl", "lm_head", "sample"] {
        assert!(row(table, name).is_some(), "no {name} in {table}");
    }
}

#[test]
fn generate_without_profiling_shows_the_stages_alone() {
    let table = output_of(&mut stepwatch("generate", fixture("qwen3"), "--no-profile --raw --max-tokens 4 Once upon"));
    assert_eq!((row(&table, "forward").is_some(), row(&table, "mlp")), (true, None), "{table}");
}

#[test]
fn bench_reports_each_batch_size_from_steps_that_ran_every_row() {
    // Prompts take several steps here, so the first rows decode long before the last.
    let results =
        bench("--batch 1,5 --prompt-len 40 --steps 9 --step-tokens 16 --inject slow,rank=0,phase=embed,us=2000");
    assert_eq!(results.iter().map(|result| &result["batch"]).collect::<Vec<_>>(), [1, 5]);
    for result in &results {
        let number = |name: &str| result[name].as_f64().expect(name);
        assert!(2e6 <= number("step_p50_ns") && number("step_p50_ns") <= number("step_p99_ns"), "{result}");
        let mean_step_ns = number("batch") / number("decode_tokens_per_second") * 1e9;
        assert!(2e6 <= mean_step_ns && mean_step_ns <= number("step_p99_ns"), "{result}");
        assert!(number("prefill_tokens_per_second") <= 16.0 / 2e-3, "{result}");
        assert!(number("tp_barrier_p50_ns") < number("step_p50_ns") && number("bandwidth_share") > 0.0, "{result}");
        assert!(result["profile"]["embed_ns"].as_u64().unwrap() >= 2_000_000 && result["device"].is_string());
    }
    assert!(results[0]["bytes_per_step"].as_u64() < results[1]["bytes_per_step"].as_u64());
}

#[test]
fn bench_can_time_more_steps_than_the_monitor_keeps() {
    let mut command = stepwatch("bench", fixture("qwen2"), "--batch 1 --prompt-len 1 --steps 1200");
    assert!(output_of(&mut command).contains("1200 decode steps"));
}

#[test]
fn profiling_is_off_by_flag_or_by_environment() {
    let flags = "--batch 1 --prompt-len 4 --steps 2";
    assert_eq!(bench(&format!("{flags} --no-profile"))[0]["profile"], json!(null));
    for (variable, value) in [("SMILE_DECODE_PROFILE", "0"), ("STEPWATCH_NO_PROFILE", "1")] {
        let output = output_of(stepwatch("bench", fixture("qwen3"), flags).env(variable, value));
        assert!(row(&output, "mlp").is_none() && row(&output, "step").is_some(), "{output}");
    }
}

#[test]
fn flags_that_cannot_work_together_say_why() {
    for (flags, words) in [
        ("--tp 3", "rank counts that work"),
        ("--device cuda:0,1 --tp 4 --precision bf16", "lists 2 GPUs"),
        ("--device cuda --precision f32", "needs --device cpu"),
        ("--max-context 5000", "max_context is 5000, but the model takes 4096 tokens (see --max-context)"),
        ("--step-tokens 9999999", "(see --step-tokens)"),
        ("--inject panic,rank=1,step=0", "names rank 1, but ranks run from 0 to 0 (see --inject)"),
        ("--prompt-len 4000 --steps 200 --batch 1", "holds 4096"),
        ("--batch 4 --max-batch 2 --prompt-len 2 --steps 2", "raise --max-batch"),
    ] {
        assert_fails(&mut stepwatch("bench", fixture("qwen3_5"), flags), &[words]);
    }
}

#[test]
fn the_automatic_device_says_what_it_chose() {
    let output = stepwatch("generate", fixture("qwen3"), "--max-tokens 1 Hi").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("--device auto chose the CPU, because"));
}
