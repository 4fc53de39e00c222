//! `tokenizer.json`, with what transformers takes from the files beside it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::sequence::Sequence;
use tokenizers::decoders::strip::Strip;
use tokenizers::normalizers::Replace;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, NormalizerWrapper};

use super::token_encoding::TokenEncoding;
use crate::model::{ModelError, Source};

const TOKENIZER: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const LLAMA_TOKENS: [(&str, &str); 3] = [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")];

pub(super) struct Vocabulary {
    pub tokenizer: tokenizers::Tokenizer,
    pub encoding: TokenEncoding,
    /// The text of `bos_token` and its like.
    pub named: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token must be a string, or an object with a content")]
enum ListedToken {
    Plain(String),
    Described {
        content: String,
        #[serde(flatten)]
        flags: Map<String, Value>,
    },
}

impl ListedToken {
    fn into_added(self, is_special: bool) -> AddedToken {
        let (content, flags) = match self {
            Self::Plain(content) => (content, Map::new()),
            Self::Described { content, flags } => (content, flags),
        };
        let flag = |name, default| flags.get(name).and_then(Value::as_bool).unwrap_or(default);
        let special = is_special || flag("special", false);
        AddedToken::from(content, special)
            .single_word(flag("single_word", false))
            .lstrip(flag("lstrip", false))
            .rstrip(flag("rstrip", false))
            .normalized(flag("normalized", !special))
    }
}

impl Vocabulary {
    pub fn read(source: &dyn Source) -> Result<Self, ModelError> {
        let failed = |cause| source.error(TOKENIZER, cause);
        let mut tokenizer: tokenizers::Tokenizer = source.json(TOKENIZER)?;
        // Files saved after training often keep that run's settings, which would cut prompts short.
        tokenizer.with_padding(None).with_truncation(None).map_err(failed)?;
        let encoding = tokenizer.get_decoder().and_then(TokenEncoding::of).ok_or_else(|| {
            source.error(TOKENIZER, "its decoder is not supported; ByteLevel, ByteFallback and Metaspace are")
        })?;

        let mut config: Map<String, Value> = source.json_if_present(CONFIG)?;
        // The older files count only where the config lacks the table that replaced them.
        let mut older_added = BTreeMap::new();
        if !config.contains_key("added_tokens_decoder") {
            config.extend(source.json_if_present::<Map<String, Value>>("special_tokens_map.json")?);
            older_added = source.json_if_present("added_tokens.json")?;
        }
        let class = config.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
        if matches!(encoding, TokenEncoding::SentencePiece) && class.starts_with("LlamaTokenizer") {
            space_as_llama(&mut tokenizer, &config).map_err(failed)?;
            for (name, text) in LLAMA_TOKENS {
                config.entry(name).or_insert(text.into());
            }
        }
        let listed = Listed::of(&config, older_added).map_err(|cause| source.error(CONFIG, cause))?;
        let named = listed.named.iter().map(|(name, token)| (name.clone(), token.content.clone())).collect();
        listed.add_to(&mut tokenizer).map_err(failed)?;
        Ok(Self { tokenizer, encoding, named })
    }
}

/// The tokens that the side files mention.
struct Listed {
    by_id: BTreeMap<u32, AddedToken>,
    named: Vec<(String, AddedToken)>,
    other_special: Vec<AddedToken>,
}

impl Listed {
    fn of(config: &Map<String, Value>, older_added: BTreeMap<String, u32>) -> Result<Self, String> {
        let token = |key: &str, value: &Value, is_special| {
            ListedToken::deserialize(value)
                .map(|token| token.into_added(is_special))
                .map_err(|cause| format!("{key}: {cause}"))
        };
        let entries = |key| config.get(key).and_then(Value::as_object).into_iter().flatten();
        let items = |key| config.get(key).and_then(Value::as_array).into_iter().flatten().map(move |item| (key, item));

        let mut by_id: BTreeMap<_, _> =
            older_added.into_iter().map(|(content, id)| (id, AddedToken::from(content, false))).collect();
        for (id, value) in entries("added_tokens_decoder") {
            let id = id.parse().map_err(|_| format!("added_tokens_decoder has {id:?} for an id"))?;
            by_id.insert(id, token("added_tokens_decoder", value, false)?);
        }
        // Flags such as `add_bos_token` have names that end in `_token` too.
        let is_token =
            |(key, value): &(&String, &Value)| key.ends_with("_token") && !value.is_null() && !value.is_boolean();
        let named = config.iter().filter(is_token).chain(entries("extra_special_tokens"));
        let named = named.map(|(key, value)| Ok((key.clone(), token(key, value, true)?)));
        let others = items("additional_special_tokens").chain(items("extra_special_tokens"));
        Ok(Self {
            by_id,
            named: named.collect::<Result<_, String>>()?,
            other_special: others.map(|(key, value)| token(key, value, true)).collect::<Result<_, _>>()?,
        })
    }

    /// New tokens get the next free ids, so the tokens whose ids are known must be added first.
    fn add_to(self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        let mut special: Vec<AddedToken> = self.named.into_iter().map(|(_, token)| token).collect();
        special.extend(self.other_special);
        let mut listed: Vec<AddedToken> = self.by_id.into_values().collect();
        for token in &mut listed {
            token.special |= special.iter().any(|special| special.content == token.content);
        }
        let known = tokenizer.get_added_tokens_decoder();
        listed.retain(|token| !known.values().any(|known| known == token));
        tokenizer.add_tokens(listed)?;

        let known = tokenizer.get_added_tokens_decoder();
        special.retain(|token| !known.values().any(|known| known.content == token.content));
        tokenizer.add_tokens(special).map(drop)
    }
}

/// transformers' `LlamaTokenizer` ignores how the file handles spaces. Unless it is `legacy`, it adds a space only at
/// the start of the whole text, and not after each special token.
fn space_as_llama(tokenizer: &mut tokenizers::Tokenizer, config: &Map<String, Value>) -> tokenizers::Result<()> {
    let flag = |name| config.get(name).and_then(Value::as_bool);
    let scheme = match (flag("add_prefix_space"), flag("legacy")) {
        (Some(false), _) => PrependScheme::Never,
        (_, Some(true)) => PrependScheme::Always,
        _ => PrependScheme::First,
    };
    let mut decoders = vec![Replace::new("▁", " ")?.into(), ByteFallback::new().into(), Fuse::new().into()];
    if scheme != PrependScheme::Never {
        decoders.push(Strip::new(' ', 1, 0).into());
    }
    tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
    tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    tokenizer.with_decoder(Some(Sequence::new(decoders)));
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tempfile::TempDir;

    use crate::text::Tokenizer;

    /// A SentencePiece vocabulary as Llama 2's converter writes it, with `files` beside it.
    fn open(files: &[(&str, serde_json::Value)]) -> Tokenizer {
        let entries = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "<", "s", ">"];
        let vocab: serde_json::Map<_, _> =
            entries.into_iter().zip(0..).map(|(entry, id)| (entry.into(), json!(id))).collect();
        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let tokenizer = json!({
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]},
            "decoder": {"type": "Sequence", "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]},
            "model": {"type": "BPE", "vocab": vocab, "merges": ["▁ a"], "unk_token": "<unk>", "byte_fallback": true},
        });
        let folder = TempDir::new().unwrap();
        for (name, content) in files.iter().chain([&("tokenizer.json", tokenizer)]) {
            std::fs::write(folder.path().join(name), content.to_string()).unwrap();
        }
        Tokenizer::open(folder.path()).unwrap()
    }

    fn chat(tokenizer: &Tokenizer, content: &str) -> Vec<u32> {
        tokenizer.encode_chat(&[json!({"role": "user", "content": content})], &serde_json::Map::new(), 99).unwrap()
    }

    #[test]
    fn llama_s_spaces_follow_its_config_and_a_guarded_token_adds_none() {
        for (legacy, add_prefix_space, expected) in
            [(false, true, [5, 1, 4]), (true, true, [5, 1, 5]), (true, false, [4, 1, 4])]
        {
            let config = json!({
                "tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_prefix_space": add_prefix_space,
                "chat_template": "a{{ bos_token }}{{ messages[0].content }}",
            });
            let tokenizer = open(&[("tokenizer_config.json", config)]);
            assert_eq!(chat(&tokenizer, "a"), expected);
            assert_eq!(chat(&tokenizer, "a<s>a"), [&expected[..], &[6, 7, 8, 4]].concat());
        }
    }

    #[test]
    fn tokens_and_templates_are_taken_from_the_old_side_files_and_the_new() {
        let template = ("chat_template.json", json!({"chat_template": "{{ pad_token }}<x>{{ eos_token }}"}));
        let old = open(&[
            template.clone(),
            ("added_tokens.json", json!({"<pad>": 10, "<x>": 9})),
            ("special_tokens_map.json", json!({"pad_token": {"content": "<pad>"}, "eos_token": "</s>"})),
        ]);
        let added = json!({"9": {"content": "<x>", "normalized": false}, "10": {"content": "<pad>", "special": true}});
        let config =
            json!({"added_tokens_decoder": added, "pad_token": "<pad>", "eos_token": "</s>", "add_bos_token": true});
        let new = open(&[
            template,
            ("tokenizer_config.json", config),
            ("special_tokens_map.json", json!({"eos_token": "<s>"})),
        ]);
        assert_eq!(chat(&new, ""), [10, 9, 2]);
        assert_eq!([old.token_id("<x>"), old.token_id("<pad>")], [Some(9), Some(10)]);
        assert_eq!([old.stop_tokens(), new.stop_tokens()], [[2], [2]]);
    }
}
