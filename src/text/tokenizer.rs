//! From text and chats to token ids.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::settings::Settings;
use super::special::{MARK, Rendered, SpecialTokenGuard};
use super::template_files::Templates;
use super::token_encoding::{TokenEncoding, byte_of};
use super::vocabulary::Vocabulary;
use crate::backend::Sampling;
use crate::model::{ModelError, open_source};

/// Why text could not be turned into tokens.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TextError {
    /// The model was not made for chat.
    #[error("this model has no chat template, in chat_template.jinja or tokenizer_config.json; send it plain text")]
    NoTemplate,
    /// The template raised an error, usually about the roles or their order.
    #[error("the model's chat template refused the messages: {0}")]
    Template(String),
    /// The start of the text alone is far beyond the context.
    #[error("the prompt has at least {tokens} tokens, but the context holds {context}")]
    TooLong {
        /// The tokens counted before giving up.
        tokens: usize,
        /// The limit given.
        context: usize,
    },
    /// The tokenizer failed.
    #[error("the text could not be tokenised: {0}")]
    Encode(String),
}

/// A model's vocabulary, chat template and generation defaults. Clones share them.
#[derive(Clone)]
pub struct Tokenizer(Arc<TokenizerData>);

struct TokenizerData {
    vocabulary: tokenizers::Tokenizer,
    encoding: TokenEncoding,
    special: BTreeSet<u32>,
    settings: Settings,
    templates: Templates,
    guard: SpecialTokenGuard,
}

impl Tokenizer {
    /// Reads `tokenizer.json` and, where the folder has them, the files beside it that transformers reads,
    /// `generation_config.json` and `config.json`. Given a GGUF file, it reads the same from that.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ModelError> {
        Self::read(path.as_ref(), None)
    }

    /// As [`open`](Self::open), with the chat template in the file `template` in place of the model's.
    #[doc(hidden)]
    pub fn open_with_template(path: impl AsRef<Path>, template: impl AsRef<Path>) -> Result<Self, ModelError> {
        Self::read(path.as_ref(), Some(template.as_ref()))
    }

    fn read(path: &Path, template: Option<&Path>) -> Result<Self, ModelError> {
        let source = &*open_source(path)?;
        let Vocabulary { tokenizer, encoding, named } = Vocabulary::read(source)?;
        let settings = Settings::read(source, named.get("eos_token").and_then(|token| tokenizer.token_to_id(token)))?;
        let templates = match template {
            Some(path) => Templates::only(path, &named)?,
            None => Templates::read(source, &named)?,
        };
        Ok(Self::new(tokenizer, encoding, settings, templates))
    }

    /// Goes with [`Model::random`](crate::Model::random): text is one token a byte, and each token
    /// reads as its id.
    #[doc(hidden)]
    pub fn placeholder() -> Self {
        let entry = |character: char| Some((character.to_string(), byte_of(character)?.into()));
        let entries: Vocab = ByteLevel::alphabet().into_iter().filter_map(entry).collect();
        let model = BPE::builder().vocab_and_merges(entries, Vec::new()).build().expect("there are no merges to fail");
        let mut vocabulary = tokenizers::Tokenizer::new(model);
        vocabulary.with_pre_tokenizer(Some(ByteLevel::new(false, false, false)));
        Self::new(vocabulary, TokenEncoding::Ids, Settings::plain(), Templates::plain())
    }

    fn new(
        vocabulary: tokenizers::Tokenizer,
        encoding: TokenEncoding,
        settings: Settings,
        templates: Templates,
    ) -> Self {
        let added = vocabulary.get_added_tokens_decoder().into_iter();
        let (special, texts): (_, Vec<_>) =
            added.filter(|(_, token)| token.special).map(|(id, token)| (id, token.content)).unzip();
        Self(Arc::new(TokenizerData {
            vocabulary,
            encoding,
            special,
            settings,
            templates,
            guard: SpecialTokenGuard::new(texts),
        }))
    }

    /// The tokens of a plain prompt, with the start token if the model has one.
    ///
    /// Text far longer than `context` tokens is refused without reading it all. Nothing is cut.
    pub fn encode(&self, text: &str, context: usize) -> Result<Vec<u32>, TextError> {
        self.refuse_if_too_long(text, context)?;
        self.ids(text, true)
    }

    /// The tokens that ask for the next turn of a chat. Each message is an object with a `role` and
    /// a `content`. `variables`, such as `enable_thinking`, go to the template too.
    ///
    /// A special token spelt out in a message or a variable, in a key or a value, stays text, so a
    /// message cannot end its own turn.
    pub fn encode_chat(
        &self,
        messages: &[Value],
        variables: &Map<String, Value>,
        context: usize,
    ) -> Result<Vec<u32>, TextError> {
        let rendered = self.render(messages, variables)?;
        self.refuse_if_too_long(&rendered.text, context)?;
        // The template has written the start token itself.
        let mut pieces = rendered.pieces();
        let mut ids = self.ids(pieces.next().unwrap_or_default(), false)?;
        for piece in pieces {
            ids.extend(self.continuing_ids(piece)?);
        }
        Ok(ids)
    }

    /// SentencePiece puts a space before a text's start, so a piece from the middle is given a start
    /// that merges with nothing.
    fn continuing_ids(&self, piece: &str) -> Result<Vec<u32>, TextError> {
        if !matches!(self.0.encoding, TokenEncoding::SentencePiece) {
            return self.ids(piece, false);
        }
        let start = self.ids(&MARK.to_string(), false)?.len();
        Ok(self.ids(&format!("{MARK}{piece}"), false)?.into_iter().skip(start).collect())
    }

    /// The bytes of one token, which need not be whole characters. An id with no entry has none.
    pub(crate) fn token_bytes(&self, id: u32) -> Vec<u8> {
        self.0.encoding.bytes(id, self.0.vocabulary.id_to_token(id))
    }

    /// The id of the token that the vocabulary writes as `entry`.
    pub(crate) fn token_id(&self, entry: &str) -> Option<u32> {
        self.0.vocabulary.token_to_id(entry)
    }

    /// Whether the same ids stand for the same text in both, apart from the tokens that each has added.
    #[doc(hidden)]
    pub fn has_vocabulary_of(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|tokenizer| &tokenizer.0.vocabulary);
        let added = [own, others].map(|vocabulary| vocabulary.get_added_tokens_decoder());
        let ids = 0..own.get_vocab_size(false).min(others.get_vocab_size(false)) as u32;
        let mut plain = ids.filter(|id| !added.iter().any(|added| added.contains_key(id)));
        plain.all(|id| own.id_to_token(id) == others.id_to_token(id))
    }

    /// The tokens that end an answer.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.0.settings.stop_tokens
    }

    /// The sampling that `generation_config.json` recommends, and temperature 1 if it names none.
    pub(crate) fn default_sampling(&self) -> &Sampling {
        &self.0.settings.sampling
    }

    /// The `max_new_tokens` of `generation_config.json`.
    pub(crate) fn default_max_tokens(&self) -> Option<usize> {
        self.0.settings.max_tokens
    }

    pub(super) fn template_source(&self) -> &str {
        self.0.templates.choose(true).map_or("", |template| &template.source)
    }

    /// Whether a text's first token carries a space that is not part of the text.
    pub(crate) fn prepends_space(&self) -> bool {
        let decoded = |id| self.0.vocabulary.decode(&[id], false).unwrap_or_default();
        self.token_id("▁")
            .is_some_and(|id| matches!(self.0.encoding, TokenEncoding::SentencePiece) && decoded(id).is_empty())
    }

    pub(super) fn render(&self, messages: &[Value], variables: &Map<String, Value>) -> Result<Rendered, TextError> {
        let has_tools = variables.get("tools").is_some_and(|tools| !tools.is_null());
        let template = self.0.templates.choose(has_tools).ok_or(TextError::NoTemplate)?;
        let mut variables = Value::Object(variables.clone());
        variables["messages"] = messages.into();
        let text = template.render(&self.0.guard.mark(variables)).map_err(|error| {
            let message = error.detail().map_or_else(|| error.to_string(), str::to_owned);
            TextError::Template(self.0.guard.unmark(&message).text)
        })?;
        Ok(self.0.guard.unmark(&text))
    }

    pub(super) fn is_special(&self, id: u32) -> bool {
        self.0.special.contains(&id)
    }

    pub(crate) fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, TextError> {
        let encoding = self.0.vocabulary.encode_fast(text, add_special_tokens);
        Ok(encoding.map_err(|cause| TextError::Encode(cause.to_string()))?.get_ids().to_vec())
    }

    /// Counts tokens a block at a time, so that refusing a prompt costs about as much as a full
    /// context does. The margin covers the tokens that the blocks' edges split.
    pub(crate) fn refuse_if_too_long(&self, text: &str, context: usize) -> Result<(), TextError> {
        const BLOCK: usize = 32 * 1024;
        const TYPICAL_TOKEN_BYTES: usize = 6;
        // Tokenising a text whole takes some hundreds of bytes for each token, so a longer one is counted first.
        const MAX_UNCOUNTED_BYTES: usize = 1 << 20;
        if text.len() <= context.saturating_mul(TYPICAL_TOKEN_BYTES).min(MAX_UNCOUNTED_BYTES).max(context) {
            return Ok(());
        }
        let mut rest = text;
        let mut tokens = 0;
        while rest.len() > BLOCK {
            let block;
            (block, rest) = rest.split_at(rest.floor_char_boundary(BLOCK));
            tokens += self.ids(block, false)?.len();
            if tokens > context + context / 8 + 16 {
                return Err(TextError::TooLong { tokens, context });
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("stop_tokens", &self.stop_tokens()).finish_non_exhaustive()
    }
}
