//! What an engine says that it is.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// An engine's settings, each under its flag's name without the dashes, such as `max-num-seqs`.
pub type Settings = BTreeMap<String, String>;

/// The flags for the most requests in a batch, in stepwatch, vLLM and SGLang.
pub const MAX_BATCH_FLAGS: [&str; 3] = ["max-batch", "max-num-seqs", "max-running-requests"];
/// Those for the most tokens in a step.
pub const STEP_TOKENS_FLAGS: [&str; 3] = ["step-tokens", "max-num-batched-tokens", "chunked-prefill-size"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct EngineDescription {
    pub name: String,
    pub model: String,
    /// Such as `vllm 0.36.0`.
    pub software: String,
    pub settings: Settings,
    pub ranks: usize,
}

/// An engine works these out from the memory that it finds free, so they differ a little between like engines.
const MEASURED_SETTINGS: [&str; 2] = ["kv-tokens", "max-total-tokens"];

impl EngineDescription {
    /// A short text that engines share if they have the same model and settings. One that names no model has none.
    pub fn config_digest(&self) -> Option<String> {
        let mut settings = self.settings.clone();
        settings.retain(|flag, _| !MEASURED_SETTINGS.contains(&flag.as_str()));
        // A staged fault stands for a real one, which no setting shows.
        settings.remove("inject");
        // Replicas on one machine are each given other cards.
        settings.entry("device".into()).and_modify(|device| device.retain(|c| !c.is_ascii_digit()));
        let config = serde_json::to_vec(&(&self.model, settings, self.ranks)).expect("every key is a string");
        let digest = hmac_sha256::Hash::hash(&config);
        (!self.model.is_empty()).then(|| digest[..6].iter().map(|byte| format!("{byte:02x}")).collect())
    }

    /// What differs from `earlier`, such as "--threads from 2 to 1".
    pub fn changes_since(&self, earlier: &Self) -> Vec<String> {
        let software = (self.software != earlier.software)
            .then(|| format!("the software from {} to {}", earlier.software, self.software));
        let flags: BTreeSet<&String> = self.settings.keys().chain(earlier.settings.keys()).collect();
        let change = |flag: &String| {
            let [before, now] = [earlier, self].map(|engine| engine.settings.get(flag).map_or("unset", String::as_str));
            (before != now).then(|| format!("{} from {before} to {now}", as_typed(flag)))
        };
        software.into_iter().chain(flags.into_iter().filter_map(change)).collect()
    }
}

/// A setting whose name is in capitals is an environment variable, and any other is a flag.
pub(crate) fn as_typed(setting: &str) -> String {
    if setting.starts_with(char::is_uppercase) { setting.to_owned() } else { format!("--{setting}") }
}

/// It serialises as `item` does, with the name of its engine first.
#[derive(Debug, Serialize)]
pub(crate) struct OfEngine<T> {
    pub engine: String,
    #[serde(flatten)]
    pub item: T,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_with_another_card_or_a_staged_fault_is_still_a_peer() {
        let digest = |more: &[(&str, &str)]| {
            let settings = [("device", "cuda:0"), ("max-batch", "8")].iter().chain(more);
            let settings = settings.map(|&(flag, value)| (flag.to_owned(), value.to_owned())).collect();
            EngineDescription { model: "m".into(), settings, ..EngineDescription::default() }.config_digest()
        };
        assert_eq!(digest(&[("device", "cuda:1"), ("inject", "slow,rank=0,phase=mlp,us=300")]), digest(&[]));
        assert_ne!(digest(&[("max-batch", "4")]), digest(&[]));
    }
}
