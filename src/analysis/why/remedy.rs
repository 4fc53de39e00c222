//! What to change, for each cause.

use stepwatch_timing::Cause;

pub fn remedies(cause: Cause) -> &'static [&'static str] {
    match cause {
        Cause::LongPrompt => &[
            "Shorten the prompt, or put what prompts share first, so that the prefix cache serves it.",
            "Raise --step-tokens to prefill prompts in fewer steps, or --threads or --tp for faster ones.",
        ],
        Cause::LongAnswer => &[
            "Lower the request's max_tokens, or judge answers by tpot, which does not grow with their length.",
            "Raise --threads or --tp for faster steps.",
        ],
        Cause::OtherPrompts => &[
            "Add --hold-slos, or set --step-tokens: lower if streams stall, higher if first tokens are late.",
            "Lower --max-context to refuse the longest prompts, or send them to a replica of their own.",
        ],
        Cause::BatchFull => &[
            "Raise --max-batch, or add a replica.",
            "Lower --max-queue, so that requests are refused at once and can go elsewhere.",
        ],
        Cause::KvFull => &[
            "Raise --kv-tokens, or on a GPU --gpu-memory-fraction.",
            "Lower --max-batch or --max-context, so that the running requests fit.",
        ],
        Cause::HeavySteps => &["Lower --max-batch for lighter steps, and add a replica for the rest."],
        Cause::SlowRank => &[
            "Check that rank's device for throttling, errors and other processes. The metric rank_info names it.",
            "Move the rank to another device with --device.",
        ],
        Cause::CpuStarved => &[
            "Find what else runs on these cores, and check the container's CPU limit.",
            "Lower --threads until all ranks' threads fit in the cores that are really free.",
        ],
        Cause::SlowSteps => &[
            "Check the whole machine: throttling, swapping, a neighbour on the memory bus.",
            "The slow steps, on the live page or in the record, name the part that grew.",
        ],
        Cause::Restart => &["Find the rank's failure among the events: run `stepwatch why` with no id."],
        Cause::Refused => &[
            "If the engine was full, add a replica, or raise --max-batch or --max-queue.",
            "If it was loading or draining, send traffic only where /health answers 200.",
        ],
        Cause::Gc => &[
            "Call gc.freeze() in that process once it has started, so that collections skip its long-lived objects.",
            "Raise its thresholds with gc.set_threshold(), and look for code that keeps many objects.",
        ],
        Cause::Compile => &["Warm up with requests of that shape before the replica takes traffic."],
        Cause::Paused => &["Find what stopped that process: a signal, a debugger, a frozen cgroup, a migration."],
        Cause::Frontend => {
            &["Profile the API server's process, which stalled while the engine worked, or run more of them."]
        }
        Cause::Grammar => &["Simplify the grammar: remove ambiguous rules, and make optional properties required."],
        Cause::Failed => &["Find which process hung or died among the events: run `stepwatch why` with no id."],
        _ => &["No setting is known to help. Start from the largest part, and from the events at that time."],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_has_remedies_of_its_own_and_their_flags_exist() {
        let manual = include_str!("../../../docs/cli.md");
        for cause in Cause::ALL {
            assert_eq!(remedies(cause) == remedies(Cause::Unknown), cause == Cause::Unknown, "{cause}");
            let words = remedies(cause).iter().flat_map(|remedy| remedy.split([' ', ',', '.', ':']));
            for flag in words.filter(|word| word.starts_with("--")) {
                assert!(manual.contains(&format!("`{flag} ")) || manual.contains(&format!("`{flag}`")), "{flag}");
            }
        }
    }
}
