//! A response's items, and the events that tell of them as they grow.

use serde::Serialize;

use super::call::{CallIdentity, OpenCall};
use super::tools::Toolbox;
use crate::server::openai::schema::random_id;
use crate::text::{CallPart, ChatText};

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
    Reasoning {
        summary: [(); 0],
        content: Vec<ContentPart>,
    },
    Message {
        role: &'static str,
        content: Vec<ContentPart>,
    },
    FunctionCall {
        #[serde(flatten)]
        identity: CallIdentity,
        arguments: String,
    },
    CustomToolCall {
        #[serde(flatten)]
        identity: CallIdentity,
        input: String,
    },
}

#[derive(Clone, Serialize)]
pub struct Item {
    pub id: String,
    #[serde(flatten)]
    kind: ItemKind,
    status: Status,
}

impl Item {
    fn of_call(call: &OpenCall, status: Status) -> Self {
        let identity = call.identity.clone();
        let kind = if call.is_custom {
            ItemKind::CustomToolCall { identity, input: call.sent.clone() }
        } else {
            ItemKind::FunctionCall { identity, arguments: call.sent.clone() }
        };
        Self { id: call.id.clone(), kind, status }
    }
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
    Input(String),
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
    open_call: Option<OpenCall>,
    /// The events that the stream has yet to send, each with its type.
    pub events: Vec<(&'static str, ItemEvent)>,
}

impl Items {
    pub fn add(&mut self, text: ChatText, tools: &Toolbox) {
        self.add_text(TextKind::Reasoning, text.reasoning);
        // The end of a call that is open precedes any text, and a new call follows it.
        let mut parts = text.calls.into_iter().peekable();
        parts.next_if(|part| part.name.is_none()).into_iter().for_each(|part| self.add_to_call(part, tools));
        self.add_text(TextKind::Answer, text.answer);
        parts.for_each(|part| self.add_to_call(part, tools));
    }

    /// Even an empty answer gets a message item.
    pub fn finish(&mut self, status: Status) {
        self.close_call(Status::Incomplete);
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
            self.close_call(Status::Incomplete);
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

    fn add_to_call(&mut self, CallPart { name, arguments, is_last, .. }: CallPart, tools: &Toolbox) {
        if let Some((tool, is_custom)) = name.map(|name| tools.tool_of(name)) {
            self.close_text(Status::Completed);
            self.close_call(Status::Incomplete);
            let call = OpenCall::new(tool, is_custom);
            self.start_item(Item::of_call(&call, Status::InProgress));
            self.open_call = Some(call);
        }
        let call = self.open_call.as_mut().expect("a call's first part has its name");
        let delta = call.push(&arguments, is_last);
        let kind = if call.is_custom {
            "response.custom_tool_call_input.delta"
        } else {
            "response.function_call_arguments.delta"
        };
        let id = call.id.clone();
        if !delta.is_empty() {
            self.emit(kind, Payload::Delta(delta)).item_id = Some(id);
        }
        if is_last {
            self.close_call(Status::Completed);
        }
    }

    /// Half of a custom tool's input would pass for all of it, so the item of such a call has none.
    fn close_call(&mut self, status: Status) {
        let Some(mut call) = self.open_call.take() else { return };
        if call.is_custom && status != Status::Completed {
            call.sent.clear();
        }
        let done = if call.is_custom {
            self.emit("response.custom_tool_call_input.done", Payload::Input(call.sent.clone()))
        } else {
            self.emit("response.function_call_arguments.done", Payload::Arguments(call.sent.clone()))
        };
        done.item_id = Some(call.id.clone());
        done.name = (!call.is_custom).then(|| call.identity.name.clone());
        self.end_item(Item::of_call(&call, status));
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
