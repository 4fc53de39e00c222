//! The tokenizer's files that a GGUF file's keys stand for.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::keys::Keys;

const NORMAL: usize = 1;
const UNKNOWN: usize = 2;
const CONTROL: usize = 3;
const USER_DEFINED: usize = 4;
const UNUSED: usize = 5;

/// A file names one end of an answer at most, and transformers' files stop on these too.
const END_TOKENS: [&str; 5] = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"];

/// The longest entry of SentencePiece's that is looked at for merges, which takes time in its length squared.
const MAX_PIECE_BYTES: usize = 256;

/// How text is cut before its bytes are merged.
#[derive(Clone, Copy, PartialEq)]
enum Splitting {
    Gpt2,
    /// GPT-2's rule, once every digit has been cut out.
    DigitsFirst,
    Llama3,
    Qwen2,
    Qwen35,
}

impl Splitting {
    fn of(keys: &Keys) -> Result<Self, String> {
        const KEY: &str = "tokenizer.ggml.pre";
        match keys.required(KEY)? {
            "gpt-2" => Ok(Self::Gpt2),
            // The converter gives Granite this name, but Granite's own tokenizer does not cut digits out.
            "refact" if keys.required::<&str>("general.architecture")? == "granitemoe" => Ok(Self::Gpt2),
            "smollm" | "refact" | "starcoder" => Ok(Self::DigitsFirst),
            "llama-bpe" | "llama3" | "llama-v3" => Ok(Self::Llama3),
            "qwen2" | "deepseek-r1-qwen" => Ok(Self::Qwen2),
            "qwen35" => Ok(Self::Qwen35),
            other => Err(format!(
                "{KEY} is {other:.80?}, and that way of splitting text is not known; qwen35, qwen2, llama-bpe, smollm, refact \
                 and gpt-2 are, so use the model's safetensors release"
            )),
        }
    }

    fn pre_tokenizer(self) -> Value {
        let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": splits});
        let steps = match self {
            Self::Gpt2 => return bytes(true),
            Self::DigitsFirst => [json!({"type": "Digits", "individual_digits": true}), bytes(true)],
            _ => [
                json!({"type": "Split", "pattern": {"Regex": self.pattern()}, "behavior": "Isolated", "invert": false}),
                bytes(false),
            ],
        };
        json!({"type": "Sequence", "pretokenizers": steps})
    }

    fn pattern(self) -> String {
        let letters = if self == Self::Qwen35 { r"\p{L}\p{M}" } else { r"\p{L}" };
        let contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
        let word = format!(r"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+");
        let digits = if self == Self::Llama3 { r"\p{N}{1,3}" } else { r"\p{N}" };
        let symbols = format!(r" ?[^\s{letters}\p{{N}}]+[\r\n]*");
        [contraction, &word, digits, &symbols, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"].join("|")
    }
}

/// A file's vocabulary, in the order of its ids.
pub(super) struct Tokens<'a> {
    keys: &'a Keys,
    texts: Vec<&'a str>,
    kinds: Vec<usize>,
    /// `None` for SentencePiece.
    splitting: Option<Splitting>,
}

/// It borrows the vocabulary, which would take far more memory as JSON values.
#[derive(Serialize)]
struct Bpe<'a> {
    #[serde(rename = "type")]
    kind: &'static str,
    vocab: HashMap<&'a str, usize>,
    merges: Vec<(&'a str, &'a str)>,
    byte_fallback: bool,
    fuse_unk: bool,
    unk_token: Option<&'a str>,
    ignore_merges: bool,
}

impl<'a> Tokens<'a> {
    pub fn new(keys: &'a Keys) -> Result<Self, String> {
        let splitting = match keys.required("tokenizer.ggml.model")? {
            "gpt2" => Some(Splitting::of(keys)?),
            "llama" => None,
            other => {
                return Err(format!(
                    "tokenizer.ggml.model is {other:.80?}, which is not supported; gpt2 and llama are"
                ));
            }
        };
        let texts: Vec<&str> = keys.required("tokenizer.ggml.tokens")?;
        let kinds = keys.optional("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![NORMAL; texts.len()]);
        if kinds.len() != texts.len() {
            return Err("tokenizer.ggml.token_type does not have an entry for each token".into());
        }
        Ok(Self { keys, texts, kinds, splitting })
    }

    /// The id and the text of the token that has this role, such as `bos`.
    fn named(&self, role: &str) -> Result<Option<(usize, &'a str)>, String> {
        let id = self.keys.optional::<usize>(&format!("tokenizer.ggml.{role}_token_id"))?;
        Ok(id.and_then(|id| Some((id, *self.texts.get(id)?))))
    }

    fn entries(&self) -> impl DoubleEndedIterator<Item = (usize, &'a str, usize)> {
        (0..self.texts.len()).map(|id| (id, self.texts[id], self.kinds[id]))
    }

    /// `tokenizer.json`.
    pub fn tokenizer(&self) -> Result<String, String> {
        let used = self.entries().rev().filter(|&(_, _, kind)| kind != UNUSED);
        let vocab: HashMap<&str, usize> = used.map(|(id, text, _)| (text, id)).collect();
        let is_sentencepiece = self.splitting.is_none();
        let model = Bpe {
            kind: "BPE",
            merges: if is_sentencepiece { self.merges_by_score(&vocab)? } else { self.listed_merges()? },
            vocab,
            byte_fallback: is_sentencepiece,
            fuse_unk: is_sentencepiece,
            unk_token: self.entries().find(|&(_, _, kind)| kind == UNKNOWN).map(|(_, text, _)| text),
            ignore_merges: self.splitting == Some(Splitting::Llama3),
        };
        let added = self.entries().filter(|(_, _, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind)).map(
            |(id, text, kind)| {
                json!({
                    "id": id, "content": text, "special": kind != USER_DEFINED,
                    "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
                })
            },
        );
        let is_qwen = matches!(self.splitting, Some(Splitting::Qwen2 | Splitting::Qwen35));
        let rest = json!({
            "version": "1.0",
            "added_tokens": added.collect::<Vec<_>>(),
            // The file does not record that Qwen's own tokenizer does this.
            "normalizer": is_qwen.then(|| json!({"type": "NFC"})),
            "pre_tokenizer": self.splitting.map(Splitting::pre_tokenizer),
            "post_processor": self.post_processor()?,
            "decoder": self.splitting.map_or(json!({"type": "ByteFallback"}), |_| Splitting::Gpt2.pre_tokenizer()),
        });

        #[derive(Serialize)]
        struct File<'a> {
            #[serde(flatten)]
            rest: Value,
            model: Bpe<'a>,
        }
        Ok(serde_json::to_string(&File { rest, model }).expect("its keys are strings"))
    }

    fn listed_merges(&self) -> Result<Vec<(&'a str, &'a str)>, String> {
        let merges: Vec<&str> = self.keys.required("tokenizer.ggml.merges")?;
        let pair =
            |merge: &'a str| merge.split_once(' ').ok_or_else(|| format!("the merge {merge:.80?} is not two tokens"));
        merges.into_iter().map(pair).collect()
    }

    /// SentencePiece joins the two neighbours that make the entry with the highest score.
    fn merges_by_score(&self, vocab: &HashMap<&'a str, usize>) -> Result<Vec<(&'a str, &'a str)>, String> {
        let scores: Vec<f64> = self.keys.required("tokenizer.ggml.scores")?;
        let mut pieces: Vec<(&str, f64)> = self
            .entries()
            .zip(scores)
            .filter(|&((_, text, kind), _)| kind == NORMAL && text.len() <= MAX_PIECE_BYTES)
            .map(|((_, text, _), score)| (text, score))
            .collect();
        pieces.sort_by(|a, b| b.1.total_cmp(&a.1));
        let cuts =
            pieces.into_iter().flat_map(|(text, _)| text.char_indices().rev().map(move |(at, _)| text.split_at(at)));
        Ok(cuts
            .filter(|(left, right)| !left.is_empty() && vocab.contains_key(left) && vocab.contains_key(right))
            .collect())
    }

    fn post_processor(&self) -> Result<Value, String> {
        let by_default = matches!(self.splitting, None | Some(Splitting::Llama3));
        let adds_start = self.keys.optional("tokenizer.ggml.add_bos_token")?.unwrap_or(by_default);
        let Some((id, text)) = self.named("bos")?.filter(|_| adds_start) else { return Ok(Value::Null) };
        let start = json!({"SpecialToken": {"id": text, "type_id": 0}});
        let [first, second] = ["A", "B"].map(|id| json!({"Sequence": {"id": id, "type_id": 0}}));
        Ok(json!({
            "type": "TemplateProcessing", "single": [start, first], "pair": [start, first, second],
            "special_tokens": {text: {"id": text, "ids": [id], "tokens": [text]}},
        }))
    }

    /// `tokenizer_config.json`.
    pub fn tokenizer_config(&self) -> Result<Value, String> {
        let mut templates = Vec::new();
        for (name, key) in [("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use")] {
            templates
                .extend(self.keys.optional::<&str>(key)?.map(|template| json!({"name": name, "template": template})));
        }
        let mut config = json!({"chat_template": templates, "added_tokens_decoder": {}});
        for (role, name) in
            [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")]
        {
            if let Some((_, text)) = self.named(role)? {
                config[name] = text.into();
            }
        }
        if self.splitting.is_none() {
            config["tokenizer_class"] = "LlamaTokenizer".into();
            config["add_prefix_space"] = self.keys.optional::<bool>("tokenizer.ggml.add_space_prefix")?.into();
        }
        Ok(config)
    }

    /// `generation_config.json`.
    pub fn generation_config(&self) -> Result<Value, String> {
        let ends = self.entries().filter(|(_, text, kind)| *kind == CONTROL && END_TOKENS.contains(text));
        let mut stops: Vec<usize> = ends.map(|(id, ..)| id).collect();
        for role in ["eos", "eot", "eom"] {
            stops.extend(self.named(role)?.map(|(id, _)| id));
        }
        let number = |name: &str| self.keys.optional::<f64>(&format!("general.sampling.{name}"));
        Ok(json!({
            "eos_token_id": stops,
            "temperature": number("temp")?,
            "top_k": self.keys.optional::<usize>("general.sampling.top_k").unwrap_or_default(),
            "top_p": number("top_p")?,
            "min_p": number("min_p")?,
            "repetition_penalty": number("penalty_repeat")?,
        }))
    }
}
