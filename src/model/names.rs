//! Where in a checkpoint the decoder is. Each wrapper that a model was saved through adds to its tensors' names.

const EMBEDDING: &str = "embed_tokens";
const HEAD: &str = "lm_head";

#[derive(Clone, Debug)]
pub(super) struct Names {
    /// What the decoder's tensor names start with.
    pub prefix: String,
    pub embedding: String,
    pub head: String,
}

impl Default for Names {
    fn default() -> Self {
        Self::of([])
    }
}

impl Names {
    pub fn of<'a>(tensors: impl IntoIterator<Item = &'a str>) -> Self {
        // Qwen3.5's draft head has tensors named like the decoder's own.
        let is_draft = |name: &str| name.split('.').any(|part| part == "mtp");
        let tensors: Vec<&str> = tensors.into_iter().filter(|name| !is_draft(name)).collect();
        let prefix_of = |module: &str| {
            let tail = format!("{module}.weight");
            let prefixes = tensors.iter().filter_map(|name| name.strip_suffix(&tail));
            let whole = prefixes.filter(|prefix| prefix.is_empty() || prefix.ends_with('.'));
            whole.min_by_key(|prefix| (prefix.len(), *prefix))
        };
        let prefix = prefix_of(EMBEDDING).or_else(|| prefix_of("layers.0.input_layernorm")).unwrap_or("model.");
        Self {
            prefix: prefix.to_owned(),
            embedding: format!("{prefix}{EMBEDDING}"),
            head: format!("{}{HEAD}", prefix_of(HEAD).unwrap_or_default()),
        }
    }
}

/// A stored name that has all the parts of `wanted`, in order, and more: as after an adapter that was not merged.
pub(super) fn wrapped_name<'a>(wanted: &str, stored: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let wraps = |name: &&str| {
        let mut parts = name.split('.');
        wanted.split('.').all(|wanted| parts.any(|part| part == wanted))
    };
    stored.filter(wraps).min_by_key(|name| (name.len(), *name))
}
