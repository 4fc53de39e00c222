//! The library's errors name config fields. This adds the flags that set them.

const FLAGS: &[(&str, &str)] = &[
    ("client_timeout", "--client-timeout"),
    ("hdr_log", "--hdr-log"),
    ("hold_slos", "--hold-slos"),
    ("kv_tokens", "--kv-tokens"),
    ("max_batch", "--max-batch"),
    ("max_connections", "--max-connections"),
    ("max_context", "--max-context"),
    ("max_queue", "--max-queue"),
    ("max_restarts", "--max-restarts"),
    ("max_tokens", "--max-tokens"),
    ("memory_fraction", "--gpu-memory-fraction"),
    ("quantize", "--quantize"),
    ("record_limit", "--record-limit"),
    ("shed", "--shed"),
    ("slos", "--slo"),
    ("step_timeout", "--step-timeout"),
    ("step_tokens", "--step-tokens"),
];

/// `lower kv_tokens` becomes `lower kv_tokens (--kv-tokens)`. Only whole words count, so paths stay as they are.
pub fn with_flags(message: &str) -> String {
    let explain = |word: &str| {
        let (name, punctuation) = word.split_at(word.trim_end_matches([',', ';', '.']).len());
        match FLAGS.iter().find(|(field, _)| *field == name.trim_matches('`')) {
            Some((_, flag)) => format!("{name} ({flag}){punctuation}"),
            None => word.to_owned(),
        }
    };
    message.split(' ').map(explain).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_get_their_flags_and_other_words_do_not() {
        assert_eq!(
            with_flags("/max_batch/a: max_batches; lower `kv_tokens`, or raise memory_fraction"),
            "/max_batch/a: max_batches; lower `kv_tokens` (--kv-tokens), or raise memory_fraction (--gpu-memory-fraction)"
        );
    }

    #[test]
    fn each_flag_is_a_documented_one() {
        for (_, flag) in FLAGS {
            assert!(include_str!("../../docs/cli.md").contains(&format!("`{flag}")), "{flag}");
        }
    }
}
