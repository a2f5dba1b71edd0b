//! A chat's next turn, whichever API asked for it: its prompt, and how its reply is read.

use everyarch_engine::text::ToolFormat;

use super::messages::Conversation;
use super::sampling::Settings;
use super::{Encoded, Job, tools};
use crate::http::Model;
use crate::http::error::ApiError;
use crate::http::reply::splitter::{CallRules, Splitting};

pub(crate) struct ChatTurn {
    pub(crate) conversation: Conversation,
    pub(crate) tools: tools::Fields,
    pub(crate) shows_reasoning: bool,
    /// Otherwise thinking stays in the content.
    pub(crate) separates_reasoning: bool,
    pub(crate) add_special_tokens: bool,
}

impl ChatTurn {
    pub(crate) fn job(self, model: &Model, mut settings: Settings) -> Result<Job, ApiError> {
        let Self { conversation, tools, .. } = self;
        settings.thinking_budget = settings.thinking_budget.or(conversation.thinking.budget());
        let shows_reasoning = self.shows_reasoning && !conversation.thinking.is_excluded();
        let prompt = conversation.prompt(model)?;
        let (at_most_one, forced) = (!tools.allows_parallel_calls(), tools.forces_a_call());
        let offered = tools.tools();
        let format = tools.apply(model, &mut settings)?;
        let parser = prompt.reply_parser_with_tools(model.text.thinking_format.is_some(), format, &offered);
        if settings.structure.is_some() && parser.is_in_arguments() {
            let message = "the last message ends inside a tool call, but a forced call, a strict tool or a response \
                           format needs the reply to start outside one; leave out one or the other";
            return Err(ApiError::invalid("continue_final_message", message));
        }
        settings.thinking = parser.thinking();
        settings.set_thinking(model, parser.thinking())?;
        let has_exact_form = settings.structure.as_ref().is_some_and(|structure| structure.param != "tools");
        settings.splitting = Splitting {
            parser: if self.separates_reasoning { parser } else { parser.with_inline_thinking() },
            starts_a_text: !prompt.is_mid_message() && !has_exact_form,
            shows_reasoning,
            calls: CallRules { at_most_one, forced, id_length: format.and_then(ToolFormat::id_length) },
        };
        let tokens = model.encode_chat(&prompt, self.add_special_tokens)?;
        Ok(Job { prompt: Encoded { tokens, echo: None }, settings })
    }
}
