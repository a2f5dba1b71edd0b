//! One streamed request, and when each part of its reply came.

use std::time::{Duration, Instant};

use eventsource_stream::{EventStreamError, Eventsource};
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Options;
use super::client::{self, Client};
use super::prompts::Prompt;

/// A reply may have this many bytes for each token that was asked for, which leaves room for logprobs.
const MAX_BYTES_A_TOKEN: usize = 64 << 10;
/// How long after `[DONE]` to wait for the body's end, which frees the connection for the next request.
const DRAIN: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Status {
    /// The run was stopped first.
    #[default]
    Unfinished,
    Done,
    Failed(String),
}

impl Status {
    /// What went wrong, which is nothing for a request that is done.
    pub(super) fn fault(&self) -> &str {
        match self {
            Self::Unfinished => "the run was stopped first",
            Self::Done => "",
            Self::Failed(cause) => cause,
        }
    }
}

/// What became of one request. Times are seconds since the run began.
#[derive(Clone, Debug, Default)]
pub(super) struct Outcome {
    pub(super) status: Status,
    pub(super) due: f64,
    pub(super) sent: f64,
    /// When each chunk with a token came. A request that is done has at least one.
    pub(super) chunks: Vec<f64>,
    pub(super) closed: f64,
    /// The prompt's tokens by our own count.
    pub(super) input_len: usize,
    pub(super) output_len: usize,
    pub(super) usage: Option<Usage>,
    pub(super) finish_reason: Option<String>,
    pub(super) text: String,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub(super) struct Usage {
    pub(super) prompt_tokens: Option<u32>,
    pub(super) completion_tokens: Option<u32>,
    pub(super) prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub(super) struct PromptDetails {
    pub(super) cached_tokens: Option<u32>,
}

impl Outcome {
    pub(super) fn input_tokens(&self) -> usize {
        self.usage.and_then(|usage| usage.prompt_tokens).map_or(self.input_len, |count| count as usize)
    }

    /// The server's count, since a chunk may hold several tokens.
    pub(super) fn counted_output(&self) -> Option<usize> {
        Some(self.usage?.completion_tokens? as usize)
    }

    pub(super) fn output_tokens(&self) -> usize {
        self.counted_output().unwrap_or(self.chunks.len())
    }

    pub(super) fn cached_tokens(&self) -> Option<usize> {
        Some(self.usage?.prompt_tokens_details?.cached_tokens? as usize)
    }

    pub(super) fn first(&self) -> f64 {
        self.chunks.first().copied().unwrap_or(self.closed)
    }

    pub(super) fn last(&self) -> f64 {
        self.chunks.last().copied().unwrap_or(self.closed)
    }

    /// The start and the length of each gap between chunks.
    pub(super) fn gaps(&self) -> impl Iterator<Item = (f64, f64)> {
        self.chunks.windows(2).map(|pair| (pair[0], pair[1] - pair[0]))
    }

    /// Takes in one event of the stream.
    fn read(&mut self, data: &str, now: f64) -> Result<(), String> {
        let unreadable = |error| format!("the server sent a chunk that is not a completion's: {error}");
        let chunk: Chunk = serde_json::from_str(data).map_err(unreadable)?;
        if chunk.error.is_some() || chunk.object.as_deref() == Some("error") {
            return Err(format!("the stream ended with an error: {}", client::error_message(data)));
        }
        self.usage = chunk.usage.or(self.usage);
        let Some(choice) = chunk.choices.into_iter().flatten().next() else { return Ok(()) };
        let ends_with_no_token = choice.finish_reason.is_some() && self.chunks.is_empty();
        if choice.delta.as_ref().is_none_or(Delta::has_token) || ends_with_no_token {
            self.chunks.push(now);
        }
        self.text.extend(choice.text.or(choice.delta.and_then(|delta| delta.content)));
        self.finish_reason = choice.finish_reason.or(self.finish_reason.take());
        Ok(())
    }
}

#[derive(Deserialize)]
struct Chunk {
    object: Option<String>,
    error: Option<Value>,
    choices: Option<Vec<Choice>>,
    usage: Option<Usage>,
}

#[derive(Deserialize)]
struct Choice {
    text: Option<String>,
    delta: Option<Delta>,
    finish_reason: Option<String>,
}

#[derive(Deserialize)]
struct Delta {
    role: Option<String>,
    content: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<Value>>,
}

impl Delta {
    /// A token's text may be empty, but so is that of the chunk that only names the role.
    fn has_token(&self) -> bool {
        let texts = [&self.content, &self.reasoning, &self.reasoning_content];
        texts.into_iter().flatten().any(|text| !text.is_empty() || self.role.is_none())
            || self.tool_calls.as_ref().is_some_and(|calls| !calls.is_empty())
    }
}

/// What all requests share.
pub(super) struct Sender {
    client: Client,
    model: String,
    chat: bool,
    fields: Map<String, Value>,
    timeout: Duration,
}

impl Sender {
    pub(super) fn new(client: Client, model: &str, options: &Options) -> Self {
        let (chat, fields) = (options.target.is_chat(), options.body.clone());
        Self { client, model: model.into(), chat, fields, timeout: options.request_timeout }
    }

    fn body(&self, Prompt { text, output_len, .. }: &Prompt) -> Value {
        let mut body = if self.chat {
            json!({"messages": [{"role": "user", "content": text}], "max_completion_tokens": output_len})
        } else {
            // As vLLM's client does, so that a penalty in the model's own defaults is not timed.
            json!({"prompt": text, "max_tokens": output_len, "repetition_penalty": 1.0})
        };
        body["model"] = self.model.as_str().into();
        body["stream"] = true.into();
        body["stream_options"] = json!({"include_usage": true});
        for (name, value) in &self.fields {
            body[name] = value.clone();
        }
        body
    }

    /// Sends the request now, and follows it until it ends or `stop` resolves.
    pub(super) async fn send(
        &self,
        prompt: Prompt,
        id: Option<String>,
        start: Instant,
        stop: impl Future,
    ) -> Outcome {
        let mut request = self.client.completion().json(&self.body(&prompt));
        if let Some(id) = id {
            request = request.header("x-request-id", id);
        }
        let Prompt { due, input_len, output_len, .. } = prompt;
        let sent = start.elapsed().as_secs_f64();
        let mut outcome = Outcome { due, sent, input_len, output_len, ..Outcome::default() };
        let status = tokio::select! {
            ending = follow(request, &mut outcome, start) => {
                ending.map_or_else(|why| Status::Failed(self.client.secrets.hide(&why)), |()| Status::Done)
            }
            () = tokio::time::sleep(self.timeout) => {
                Status::Failed(format!("not finished after {:?}, the --request-timeout", self.timeout))
            }
            _ = stop => Status::Unfinished,
        };
        Outcome { status, closed: start.elapsed().as_secs_f64(), ..outcome }
    }
}

async fn follow(
    request: reqwest::RequestBuilder,
    outcome: &mut Outcome,
    start: Instant,
) -> Result<(), String> {
    let reply = request.send().await.map_err(|error| {
        let stage = if error.is_connect() { "cannot connect" } else { "no reply" };
        format!("{stage}: {}", client::cause(&error))
    })?;
    if !reply.status().is_success() {
        return client::body(reply).await.map(drop);
    }
    let mut room = (outcome.output_len + 16) * MAX_BYTES_A_TOKEN;
    let bytes = reply.bytes_stream().map(|bytes| {
        let bytes = bytes.map_err(|error| format!("the stream broke: {}", client::cause(&error)))?;
        room = room.checked_sub(bytes.len()).ok_or("the reply is far longer than was asked for")?;
        Ok::<_, String>(bytes)
    });
    // The parser panics on a stream that opens with a byte order mark, so it gets an empty line first.
    let mut events = futures_util::stream::iter([Ok("\n".into())]).chain(bytes).eventsource();
    let mut is_complete = false;
    while let Some(event) = events.next().await {
        let event = event.map_err(|error| match error {
            EventStreamError::Transport(cause) => cause,
            _ => "the reply is not a stream of events in UTF-8".into(),
        })?;
        if event.data.trim() == "[DONE]" {
            is_complete = true;
            let _ = tokio::time::timeout(DRAIN, events.next()).await;
            break;
        }
        outcome.read(&event.data, start.elapsed().as_secs_f64())?;
    }
    if outcome.chunks.is_empty() {
        Err("the reply had no streamed token".into())
    } else if !is_complete && outcome.finish_reason.is_none() {
        Err("the stream ended early, with no finish reason".into())
    } else {
        Ok(())
    }
}
