//! Choosing a model's GGUF file by the name of its quantization.

use std::collections::BTreeSet;

use crate::model::{is_model_file, split_names};

/// The files of the one model among `names` that `tag` stands for. `tag` is the end of a name, such as `Q4_K_M`, or all of it.
pub(super) fn choose(names: &[String], tag: &str) -> Result<Vec<String>, String> {
    let models = models(names);
    let is_named =
        |parts: &&Vec<String>| tag_of(&parts[0]).eq_ignore_ascii_case(tag) || parts.iter().any(|name| name == tag);
    let ends_so = |parts: &&Vec<String>| {
        let own = tag_of(&parts[0]).to_ascii_lowercase();
        own.strip_suffix(&tag.to_ascii_lowercase()).is_some_and(|start| start.ends_with(['-', '_']))
    };
    let named: Vec<_> = models.iter().filter(is_named).collect();
    let found = if named.is_empty() { models.iter().filter(ends_so).collect() } else { named };
    match found[..] {
        [parts] => Ok(parts.clone()),
        [] if models.is_empty() => Err("the model has no GGUF files".into()),
        [] => Err(format!("the model has no such GGUF file; it has {}", tags(names).join(", "))),
        ref several => {
            let names: Vec<&str> = several.iter().map(|parts| parts[0].as_str()).collect();
            Err(format!("several files have that name; put one of these after the colon: {}", names.join(", ")))
        }
    }
}

/// What may be put after the colon to choose among `names`.
pub(super) fn tags(names: &[String]) -> Vec<String> {
    let tags: BTreeSet<String> = models(names).iter().map(|parts| tag_of(&parts[0]).to_owned()).collect();
    tags.into_iter().collect()
}

/// Each GGUF model among `names`, as the names of its parts.
fn models(names: &[String]) -> BTreeSet<Vec<String>> {
    let is_model = |name: &&String| name.rsplit('/').next().is_some_and(is_model_file);
    let all_parts = |name: &String| split_names(name).unwrap_or_else(|| vec![name.clone()]);
    names.iter().filter(is_model).map(all_parts).collect()
}

/// The last word of a file's name. unsloth's `UD-` is a part of it, since it marks another recipe.
fn tag_of(name: &str) -> &str {
    let number_len = if split_names(name).is_some() { "-00001-of-00002".len() } else { 0 };
    let stem = &name[..name.len() - number_len - ".gguf".len()];
    let start = stem.rfind(['-', '.', '/']).map_or(0, |at| at + 1);
    &stem[stem[..start].strip_suffix("UD-").map_or(start, str::len)..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_names_one_whole_recipe_in_any_case_with_all_its_parts() {
        let names = [
            "README.md",
            "mmproj-F16.gguf",
            "M-4B-BF16.gguf",
            "m-4b.f16.gguf",
            "M-4B-Q4_K_M.gguf",
            "M-4B-UD-Q4_K_M.gguf",
            "M-4B-Q4_0_4_4.gguf",
            "Q8_0/M-4B-Q8_0-00002-of-00002.gguf",
            "M-4B-UD-Q4_K_XL.gguf",
            "m_Q5_0.gguf",
            "a/M-Q6_K.gguf",
            "b/M-Q6_K.gguf",
        ]
        .map(String::from);
        let chosen = |tag| choose(&names, tag).map_or_else(|cause| cause, |parts| parts.join(" "));
        assert_eq!(
            ["q4_k_m", "UD-Q4_K_M", "F16"].map(chosen),
            ["M-4B-Q4_K_M.gguf", "M-4B-UD-Q4_K_M.gguf", "m-4b.f16.gguf"]
        );
        assert_eq!(chosen("Q8_0"), "Q8_0/M-4B-Q8_0-00001-of-00002.gguf Q8_0/M-4B-Q8_0-00002-of-00002.gguf");
        assert_eq!(["Q4_K_XL", "Q5_0"].map(chosen), ["M-4B-UD-Q4_K_XL.gguf", "m_Q5_0.gguf"]);
        assert!(chosen("Q4_0").contains("it has BF16, Q4_0_4_4, Q4_K_M, Q6_K, Q8_0, UD-Q4_K_M, "));
        assert!(chosen("Q6_K").ends_with("a/M-Q6_K.gguf, b/M-Q6_K.gguf") && chosen("b/M-Q6_K.gguf") == "b/M-Q6_K.gguf");
    }
}
