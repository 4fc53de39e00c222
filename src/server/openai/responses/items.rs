//! A response's items, and the events that tell of them as they grow.

use serde::Serialize;

use crate::server::openai::schema::random_id;
use crate::text::{ChatText, ToolCall};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ContentPart {
    ReasoningText { text: String },
    OutputText { text: String, annotations: [(); 0], logprobs: [(); 0] },
}

#[derive(Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ItemKind {
    Reasoning { summary: [(); 0], content: Vec<ContentPart> },
    Message { role: &'static str, content: Vec<ContentPart> },
    FunctionCall { call_id: String, name: String, arguments: String },
}

#[derive(Clone, Serialize)]
pub struct Item {
    id: String,
    #[serde(flatten)]
    kind: ItemKind,
    status: Status,
}

/// An event about one item. Which fields it has depends on its type.
#[derive(Default, Serialize)]
pub struct ItemEvent {
    output_index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    item_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_index: Option<usize>,
    #[serde(flatten)]
    payload: Option<Payload>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<[(); 0]>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Payload {
    Item(Item),
    Part(ContentPart),
    Delta(String),
    Text(String),
    Arguments(String),
}

#[derive(Clone, Copy, PartialEq)]
enum TextKind {
    Reasoning,
    Answer,
}

impl TextKind {
    fn part(self, text: String) -> ContentPart {
        match self {
            Self::Reasoning => ContentPart::ReasoningText { text },
            Self::Answer => ContentPart::OutputText { text, annotations: [], logprobs: [] },
        }
    }

    fn kind(self, content: Vec<ContentPart>) -> ItemKind {
        match self {
            Self::Reasoning => ItemKind::Reasoning { summary: [], content },
            Self::Answer => ItemKind::Message { role: "assistant", content },
        }
    }

    fn events(self) -> [&'static str; 2] {
        match self {
            Self::Reasoning => ["response.reasoning_text.delta", "response.reasoning_text.done"],
            Self::Answer => ["response.output_text.delta", "response.output_text.done"],
        }
    }
}

#[derive(Default)]
pub struct Items {
    pub done: Vec<Item>,
    /// The id and the text so far of the item that is being written.
    open: Option<(TextKind, String, String)>,
    /// The events that the stream has yet to send, each with its type.
    pub events: Vec<(&'static str, ItemEvent)>,
}

impl Items {
    pub fn add(&mut self, text: ChatText) {
        self.add_text(TextKind::Reasoning, text.reasoning);
        self.add_text(TextKind::Answer, text.answer);
        text.calls.into_iter().for_each(|call| self.add_call(call));
    }

    /// Even an empty answer gets a message item.
    pub fn finish(&mut self, status: Status) {
        if self.done.is_empty() && self.open.is_none() {
            self.start_text(TextKind::Answer);
        }
        self.close_text(status);
    }

    fn add_text(&mut self, text_kind: TextKind, more: String) {
        if more.is_empty() {
            return;
        }
        if self.open.as_ref().is_none_or(|(open, ..)| *open != text_kind) {
            self.close_text(Status::Completed);
            self.start_text(text_kind);
        }
        let (_, id, text) = self.open.as_mut().expect("it was started");
        *text += &more;
        let id = id.clone();
        self.emit_for_text(text_kind.events()[0], text_kind, &id, Payload::Delta(more));
    }

    fn start_text(&mut self, text_kind: TextKind) {
        let id = random_id(if text_kind == TextKind::Answer { "msg_" } else { "rs_" });
        self.start_item(Item { id: id.clone(), kind: text_kind.kind(Vec::new()), status: Status::InProgress });
        self.emit_for_text("response.content_part.added", text_kind, &id, Payload::Part(text_kind.part(String::new())));
        self.open = Some((text_kind, id, String::new()));
    }

    fn close_text(&mut self, status: Status) {
        let Some((text_kind, id, text)) = self.open.take() else { return };
        self.emit_for_text(text_kind.events()[1], text_kind, &id, Payload::Text(text.clone()));
        self.emit_for_text("response.content_part.done", text_kind, &id, Payload::Part(text_kind.part(text.clone())));
        self.end_item(Item { id, kind: text_kind.kind(vec![text_kind.part(text)]), status });
    }

    fn add_call(&mut self, ToolCall { name, arguments, .. }: ToolCall) {
        self.close_text(Status::Completed);
        let id = random_id("fc_");
        let call_id = random_id("call_");
        let item = |arguments: &str, status| {
            let kind =
                ItemKind::FunctionCall { call_id: call_id.clone(), name: name.clone(), arguments: arguments.into() };
            Item { id: id.clone(), kind, status }
        };
        self.start_item(item("", Status::InProgress));
        self.emit("response.function_call_arguments.delta", Payload::Delta(arguments.clone())).item_id =
            Some(id.clone());
        let done = self.emit("response.function_call_arguments.done", Payload::Arguments(arguments.clone()));
        done.item_id = Some(id.clone());
        done.name = Some(name.clone());
        self.end_item(item(&arguments, Status::Completed));
    }

    fn start_item(&mut self, item: Item) {
        self.emit("response.output_item.added", Payload::Item(item));
    }

    fn end_item(&mut self, item: Item) {
        self.emit("response.output_item.done", Payload::Item(item.clone()));
        self.done.push(item);
    }

    fn emit_for_text(&mut self, kind: &'static str, text_kind: TextKind, id: &str, payload: Payload) {
        let has_logprobs = text_kind == TextKind::Answer && !matches!(payload, Payload::Part(_));
        let event = self.emit(kind, payload);
        event.item_id = Some(id.into());
        event.content_index = Some(0);
        event.logprobs = has_logprobs.then_some([]);
    }

    fn emit(&mut self, kind: &'static str, payload: Payload) -> &mut ItemEvent {
        let event = ItemEvent { output_index: self.done.len(), payload: Some(payload), ..ItemEvent::default() };
        &mut self.events.push_mut((kind, event)).1
    }
}
