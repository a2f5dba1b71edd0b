//! The fields of a chat that say whether the model thinks and how hard, in OpenAI's and SGLang's spellings.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::http::body::whole;

#[derive(Default, Deserialize, ToSchema)]
pub(crate) struct Fields {
    /// Goes to the template. `none` or `off` turns `enable_thinking` off, and any other turns it on.
    reasoning_effort: Option<String>,
    reasoning: Option<ThinkingSetting>,
    /// Wins over `reasoning`.
    thinking: Option<ThinkingSetting>,
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = r#"expected true, false, or an object such as {"type": "enabled", "budget_tokens": 100}"#
)]
enum ThinkingSetting {
    Switch(bool),
    Options(ThinkingOptions),
}

#[derive(Deserialize, ToSchema)]
struct ThinkingOptions {
    r#type: Option<ThinkingType>,
    #[serde(alias = "enable")]
    enabled: Option<bool>,
    #[serde(alias = "reasoning_effort")]
    effort: Option<String>,
    /// Like `thinking_token_budget`; a negative one is no limit. Also called `max_tokens`.
    #[serde(default, alias = "max_tokens", deserialize_with = "whole")]
    budget_tokens: Option<i64>,
    /// Leaves the thinking out of the reply.
    exclude: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ThinkingType {
    Enabled,
    #[serde(alias = "auto")]
    Adaptive,
    Disabled,
}

impl ThinkingSetting {
    fn options(&self) -> Option<&ThinkingOptions> {
        if let Self::Options(options) = self { Some(options) } else { None }
    }

    fn is_on(&self) -> Option<bool> {
        match self {
            Self::Switch(is_on) => Some(*is_on),
            Self::Options(options) => {
                options.r#type.map(|kind| kind != ThinkingType::Disabled).or(options.enabled)
            }
        }
    }
}

impl Fields {
    fn settings(&self) -> impl Iterator<Item = &ThinkingSetting> {
        self.thinking.iter().chain(&self.reasoning)
    }

    fn option<'a, T>(&'a self, read: impl Fn(&'a ThinkingOptions) -> Option<T>) -> Option<T> {
        self.settings().filter_map(ThinkingSetting::options).find_map(read)
    }

    /// Sets the variables that templates read. Some know the switch as `thinking`.
    pub(crate) fn apply(&self, variables: &mut Map<String, Value>) {
        let effort = self.option(|options| options.effort.as_deref()).or(self.reasoning_effort.as_deref());
        let effort = effort.map(|effort| if effort == "off" { "none" } else { effort });
        let switch = self.settings().find_map(ThinkingSetting::is_on);
        if let Some(is_on) = switch.or(effort.map(|effort| effort != "none")) {
            variables.extend(["enable_thinking", "thinking"].map(|name| (name.into(), is_on.into())));
        }
        variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
    }

    pub(crate) fn budget(&self) -> Option<usize> {
        self.option(|options| options.budget_tokens)?.try_into().ok()
    }

    pub(crate) fn is_excluded(&self) -> bool {
        self.option(|options| options.exclude) == Some(true)
    }
}
