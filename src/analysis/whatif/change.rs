//! The settings that can be changed, and `--set`'s names for them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::str::FromStr;

use stepwatch_timing::replay::{MAX_BATCH_FLAGS, STEP_TOKENS_FLAGS};

/// The flags for the size of the KV cache, in stepwatch, vLLM and SGLang. vLLM's counts blocks.
pub const KV_FLAGS: [&str; 3] = ["kv-tokens", "num-gpu-blocks-override", "max-total-tokens"];
pub const KV_BYTES_FLAG: &str = "kv-cache-memory-bytes";
const REPLICAS_FLAGS: [&str; 3] = ["replicas", "data-parallel-size", "dp-size"];
/// These also hold the weights, whose size is not in the record.
const MEMORY_SHARE_FLAGS: [&str; 3] = ["gpu-memory-fraction", "gpu-memory-utilization", "mem-fraction-static"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Setting {
    MaxBatch,
    StepTokens,
    /// It is 1 or 0.
    HoldSlos,
    KvTokens,
    Replicas,
    /// A multiple of the recorded traffic.
    Rate,
}

impl Setting {
    pub fn limits(self) -> RangeInclusive<f64> {
        match self {
            Self::MaxBatch => 1.0..=65_536.0,
            Self::StepTokens => 1.0..=1_048_576.0,
            Self::HoldSlos => 0.0..=1.0,
            Self::KvTokens => 1.0..=1_073_741_824.0,
            Self::Replicas => 1.0..=1_024.0,
            Self::Rate => 0.01..=100.0,
        }
    }
}

/// New values for some settings, on every engine.
pub type Change = BTreeMap<Setting, f64>;

/// One `--set`, such as `max-num-seqs=16`.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub setting: Setting,
    /// Without dashes. It says what unit the value is in.
    pub flag: String,
    pub value: f64,
}

impl FromStr for Assignment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_start_matches('-');
        let (flag, value) = text.split_once(['=', ' ']).unwrap_or((text, ""));
        let flag = flag.to_ascii_lowercase().replace('_', "-");
        let setting = setting_of(&flag)?;
        let value = match (setting, value.trim()) {
            (Setting::HoldSlos, "" | "1" | "true" | "on" | "yes") => 1.0,
            (Setting::HoldSlos, "0" | "false" | "off" | "no") => 0.0,
            (Setting::HoldSlos, _) => return Err("hold-slos is true or false".into()),
            (_, number) => {
                let limits = if flag == KV_BYTES_FLAG { 1.0..=1e15 } else { setting.limits() };
                let is_allowed =
                    |value: &f64| limits.contains(value) && (setting == Setting::Rate || value.fract() == 0.0);
                let kind = if setting == Setting::Rate { "a multiple of the traffic" } else { "a whole number" };
                let wanted =
                    || format!("write {flag}=N, where N is {kind} from {} to {}", limits.start(), limits.end());
                number.parse().ok().filter(is_allowed).ok_or_else(wanted)?
            }
        };
        Ok(Self { setting, flag, value })
    }
}

fn setting_of(flag: &str) -> Result<Setting, String> {
    match flag {
        _ if MAX_BATCH_FLAGS.contains(&flag) => Ok(Setting::MaxBatch),
        _ if STEP_TOKENS_FLAGS.contains(&flag) => Ok(Setting::StepTokens),
        _ if KV_FLAGS.contains(&flag) || flag == KV_BYTES_FLAG => Ok(Setting::KvTokens),
        _ if REPLICAS_FLAGS.contains(&flag) => Ok(Setting::Replicas),
        "hold-slos" => Ok(Setting::HoldSlos),
        "rate" => Ok(Setting::Rate),
        _ if MEMORY_SHARE_FLAGS.contains(&flag) => {
            Err("the record does not say how much of the memory the weights take; set kv-tokens instead".into())
        }
        _ => {
            Err("set max-batch, step-tokens, kv-tokens, replicas, hold-slos or rate, or the engine's flag for one"
                .into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_goes_by_any_engines_name_and_a_bad_one_says_what_is_wanted() {
        for (text, setting, value) in [
            ("max-batch=16", Setting::MaxBatch, 16.0),
            ("--max-num-seqs 16", Setting::MaxBatch, 16.0),
            ("chunked_prefill_size=2048", Setting::StepTokens, 2048.0),
            ("--hold-slos", Setting::HoldSlos, 1.0),
            ("hold-slos=false", Setting::HoldSlos, 0.0),
            ("rate=0.5", Setting::Rate, 0.5),
        ] {
            let assignment: Assignment = text.parse().unwrap();
            assert_eq!((assignment.setting, assignment.value), (setting, value), "{text}");
        }
        for (text, wanted) in [
            ("max-batch", "max-batch=N"),
            ("max-batch=0", "from 1 to 65536"),
            ("replicas=1.5", "a whole number"),
            ("rate=NaN", "a multiple of the traffic"),
            ("hold-slos=2", "true or false"),
            ("gpu-memory-utilization=0.95", "set kv-tokens"),
            ("threads=2", "set max-batch, "),
        ] {
            assert!(text.parse::<Assignment>().unwrap_err().contains(wanted), "{text}");
        }
    }
}
