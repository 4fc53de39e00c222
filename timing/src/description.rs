//! What an engine says that it is.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// An engine's settings, each under its flag's name without the dashes, such as `max-num-seqs`.
pub type Settings = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct EngineDescription {
    pub name: String,
    pub model: String,
    /// Such as `vllm 0.36.0`.
    pub software: String,
    pub settings: Settings,
}

impl EngineDescription {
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
