//! What to change for each cause, in the engine's own flags and with their present values.

use crate::description::{EngineDescription, MAX_BATCH_FLAGS, STEP_TOKENS_FLAGS, as_typed};
use crate::events::stall::StallKind;
use crate::requests::cause::{CacheMissReason, Cause};
use crate::requests::record::RequestRecord;

/// Something that most engines can set: its names in stepwatch, vLLM and SGLang, and the words for any other engine.
/// Of several names that one engine reports, the first is the one in force.
struct Setting(&'static [&'static str], &'static str);

const MAX_BATCH: Setting = Setting(&MAX_BATCH_FLAGS, "the limit on the batch's size");
const STEP_TOKENS: Setting = Setting(&STEP_TOKENS_FLAGS, "the limit on a step's tokens");
const KV_CACHE: Setting = Setting(
    &[
        "kv-tokens",
        "num-gpu-blocks-override",
        "kv-cache-memory-bytes",
        "gpu-memory-utilization",
        "max-total-tokens",
        "mem-fraction-static",
    ],
    "the size of the KV cache",
);
const MAX_CONTEXT: Setting =
    Setting(&["max-context", "max-model-len", "context-length"], "the limit on a request's context");
const MAX_QUEUE: Setting = Setting(&["max-queue", "max-queued-requests"], "the limit on the queue's length");
const RANKS: Setting = Setting(&["tp", "tensor-parallel-size", "tp-size"], "the number of ranks");
const THREADS: Setting = Setting(&["threads", "OMP_NUM_THREADS"], "the number of threads");
const GRAPH_BATCH: Setting =
    Setting(&["max-cudagraph-capture-size", "cuda-graph-max-bs-decode"], "the largest batch that has a CUDA graph");
const FRONTENDS: Setting = Setting(&["api-server-count", "tokenizer-worker-num"], "the number of frontends");

impl EngineDescription {
    /// Such as "--max-num-seqs (now 4)".
    fn name_of(&self, Setting(flags, otherwise): &Setting) -> String {
        let known =
            flags.iter().find_map(|&flag| Some(format!("{} (now {})", as_typed(flag), self.settings.get(flag)?)));
        known.unwrap_or_else(|| (*otherwise).to_owned())
    }

    /// `None` for an engine that has no such flag.
    fn holds_slos(&self) -> Option<bool> {
        self.settings.get("hold-slos").map(|value| value == "true")
    }
}

impl RequestRecord {
    /// What to change about its [`factor`](Self::factor): its [`remedies`](Self::remedies), or where it has none, advice
    /// that fits any engine.
    pub fn advice(&self) -> Vec<String> {
        if !self.remedies.is_empty() {
            return self.remedies.clone();
        }
        remedies(self.factor, None, self.cache.map(|miss| miss.reason), &EngineDescription::default())
    }
}

/// For heavy steps that a smaller batch would not have made lighter.
pub(super) const DRAFTS_REMEDY: &str =
    "Draft fewer tokens a step, or judge answers by tpot. Drafts make each gap longer, and the gaps fewer.";

/// For steps that fell out of their graphs.
pub(super) fn graph_remedy(engine: &EngineDescription) -> String {
    format!("Raise {}, so that these steps run in a graph.", engine.name_of(&GRAPH_BATCH))
}

/// For a cause that says little by itself, the line of code is the lead. This takes the place of its general remedies.
pub(super) fn stack_remedy(cause: Cause, stack: &[String]) -> Option<String> {
    let line = stack.first()?;
    match cause {
        Cause::SlowSteps | Cause::Unknown => Some(format!(
            "The engine was held up at {line}. Find what that call waited for or computed, and take it off the step's path."
        )),
        Cause::Gil => Some(format!(
            "The thread that held the GIL was at {line}. Move that work to a process of its own, or into calls that release the GIL."
        )),
        _ => None,
    }
}

pub(super) fn remedies(
    cause: Cause,
    stall: Option<StallKind>,
    cache_miss: Option<CacheMissReason>,
    engine: &EngineDescription,
) -> Vec<String> {
    let name = |setting| engine.name_of(setting);
    let remedies: &[&str] = match (cause, stall) {
        (Cause::LongPrompt, _) => &[
            "Shorten the prompt, or put what prompts share first, so that the prefix cache serves it.",
            &format!("Raise {} to prefill in fewer steps, or {} for faster ones.", name(&STEP_TOKENS), name(&RANKS)),
        ],
        (Cause::LongAnswer, _) => {
            &["Lower the request's max_tokens, or judge answers by tpot, which does not grow with their length."]
        }
        (Cause::OtherPrompts, _) => &[
            &match engine.holds_slos() {
                Some(false) => format!("Add --hold-slos, or lower {} if decode stalls.", name(&STEP_TOKENS)),
                _ => format!("Lower {} if decode stalls, or raise it if first tokens are late.", name(&STEP_TOKENS)),
            },
            &format!(
                "Lower {} to refuse the longest prompts, or send them to a replica of their own.",
                name(&MAX_CONTEXT)
            ),
        ],
        (Cause::BatchFull, _) if engine.holds_slos() == Some(true) => &[
            "With --hold-slos the batch is also full when another request would break the SLOs. Add a replica, or loosen them.",
            &format!("Raise {} only if that many requests were running.", name(&MAX_BATCH)),
        ],
        (Cause::BatchFull, _) => &[&format!("Raise {}, or add a replica.", name(&MAX_BATCH))],
        (Cause::KvFull, _) => &[
            &format!("Raise {}.", name(&KV_CACHE)),
            &format!("Lower {} or {}, so that the running requests fit.", name(&MAX_BATCH), name(&MAX_CONTEXT)),
        ],
        (Cause::HeavySteps, _) => {
            &[&format!("Lower {} for lighter steps, and add a replica for the rest.", name(&MAX_BATCH))]
        }
        (Cause::SlowRank, _) => &[
            "Check that rank's device and host for throttling, errors and other processes. The metric rank_info names it.",
        ],
        (Cause::CpuStarved | Cause::Frontend, Some(StallKind::CpuQuota)) => {
            &[&format!("Raise the container's CPU limit, or lower {} to fit in it.", name(&THREADS))]
        }
        (Cause::CpuStarved, _) | (Cause::Frontend, Some(StallKind::CoreWait)) => &[
            "Find what else runs on these cores, and check the container's CPU limit.",
            &format!("Lower {} until all threads fit in the cores that are really free.", name(&THREADS)),
        ],
        (Cause::SlowSteps, _) => &[
            "Start from the part of the step that grew.",
            "If every part grew, look for swapping, lower clocks, or a neighbour on the memory bus.",
        ],
        (Cause::Restart | Cause::Failed, _) => &["Find the failure among the events: run `stepwatch why` with no id."],
        (Cause::Refused, _) => &[
            &format!("If the engine was full, add a replica, or raise {} or {}.", name(&MAX_BATCH), name(&MAX_QUEUE)),
            "If it was loading or draining, send traffic only where /health answers 200.",
        ],
        (Cause::Gc, _) | (Cause::Frontend, Some(StallKind::Gc)) => &[
            "Call gc.freeze() in that process once it has started, so that collections skip its long-lived objects.",
            "Raise its thresholds with gc.set_threshold(), and look for code that keeps many objects.",
        ],
        (Cause::Gil, _) | (Cause::Frontend, Some(StallKind::Gil)) => {
            &["Move the other thread's work to a process of its own, or into calls that release the GIL."]
        }
        (Cause::Compile, _) => {
            &["Warm up with requests of that shape and those options before the replica takes traffic."]
        }
        (Cause::Paused, _) | (Cause::Frontend, Some(StallKind::Paused)) => {
            &["Find what stopped that process: a signal, a debugger, a frozen cgroup, a migration."]
        }
        (Cause::Frontend, _) => &[
            "Look at what the frontend was doing: large prompts, slow templates, or a call that blocks its event loop.",
            &format!("Raise {}, or add a replica.", name(&FRONTENDS)),
        ],
        (Cause::Grammar, _) => &[
            "Send a request with that grammar before the replica takes traffic, and reuse the same few grammars.",
            "Simplify the grammar: remove ambiguous rules, and make optional properties required.",
        ],
        (Cause::CacheMiss, _) => &[&match cache_miss {
            Some(CacheMissReason::Evicted) => {
                format!("Raise {}, so that prefixes stay cached for longer.", name(&KV_CACHE))
            }
            Some(CacheMissReason::NoState) => {
                "A hybrid model resumes only where it saved its state. Let prompts differ only at their ends."
                    .to_owned()
            }
            _ => "Move what changes at that token, such as a time or an id, to the end of the prompt.".to_owned(),
        }],
        (Cause::KvTransfer, _) => &["Check the prefill replica's load, and the network between it and this one."],
        (Cause::Throttled, Some(StallKind::ThermalLimit)) => &["Check that device's cooling, or move the replica."],
        (Cause::Throttled, _) => {
            &["Check that device's power limit and clock settings with `nvidia-smi -q -d POWER,CLOCK`."]
        }
        (Cause::Regression, _) => &[
            "Undo what changed since the earlier run. If nothing did, compare the machine, the driver and the libraries.",
            "If this speed is intended, start a new record, so that later runs are compared with this one.",
        ],
        (Cause::SlowReplica, _) => &[
            "Take this replica out of service, and compare its machine with its peers': the device, its clocks, the driver, the neighbours.",
        ],
        (Cause::Lockstep, _) => &[
            "Replicas of a mixture wait for each other in every step. Look at that replica's own requests and events.",
            &format!("If it was only prefilling, lower {}, or prefill on other machines.", name(&STEP_TOKENS)),
        ],
        (Cause::Unknown, _) => {
            &["No setting is known to help. Start from the largest part, and from the events at that time."]
        }
    };
    remedies.iter().map(|&remedy| remedy.to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remedy_names_only_flags_that_the_engine_has_and_gives_their_values() {
        let settings = [("max-num-seqs".to_owned(), "4".to_owned())].into();
        let vllm = EngineDescription { settings, ..EngineDescription::default() };
        assert_eq!(remedies(Cause::BatchFull, None, None, &vllm), ["Raise --max-num-seqs (now 4), or add a replica."]);
        for cause in Cause::ALL {
            let text = remedies(cause, None, None, &vllm).join(" ").replace("--max-num-seqs (now 4)", "");
            assert!(!text.contains("--"), "{cause}: {text}");
        }
    }
}
