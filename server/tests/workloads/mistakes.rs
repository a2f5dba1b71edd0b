//! Checkpoints altered so that a right server does what a wrong one would. They show what the bound catches.

use serde_json::json;

use crate::case::Case;
use crate::recipe::{Tensor, group_bytes};
use crate::server::Rig;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Mistake {
    NoBias,
    NoHeadNorms,
    NoGroupIndex,
    /// The last of this many ranks adds nothing to the sums.
    NoLastRank(usize),
    NoWindow,
    NoRopeScaling,
    ZerosReadAsV1,
}

impl Case {
    /// Asserts that the checkpoint, with any one of `mistakes`, is outside the bound in both phases.
    #[track_caller]
    pub(crate) fn assert_tells_apart(name: &str, rig: &Rig, mistakes: &[Mistake]) {
        for &mistake in mistakes {
            let mut case = Self::named(name);
            case.make(mistake);
            case.name = format!("{name} with {mistake:?}");
            let (errors, _) = case.errors(rig, "");
            assert!(errors.are_plainly_wrong(), "{} would pass: {errors:?}", case.name);
        }
    }

    fn make(&mut self, mistake: Mistake) {
        match mistake {
            Mistake::NoBias => self.ending_in(&[".bias"]).for_each(|bias| bias.bytes.fill(0)),
            Mistake::NoHeadNorms => {
                // Without them, Qwen3 is Llama.
                self.tensors.retain(|name, _| !name.contains(".q_norm.") && !name.contains(".k_norm."));
                self.config()["architectures"] = json!(["LlamaForCausalLM"]);
                self.config()["model_type"] = json!("llama");
            }
            Mistake::NoGroupIndex => {
                let size = self.config()["quantization_config"]["group_size"].as_u64().unwrap() as usize;
                self.ending_in(&[".g_idx"])
                    .for_each(|index| index.bytes = group_bytes(0..index.shape[0], size));
            }
            Mistake::NoLastRank(ranks) => {
                // A row of each holds every rank's share in turn: the inputs of a dense matrix that is
                // summed over ranks, or in a packed model the scales of what feeds those inputs.
                let shared = ["o_proj.weight", "down_proj.weight", "v_proj.scales", "up_proj.scales"];
                for tensor in self.ending_in(&shared) {
                    let width = tensor.bytes.len() / tensor.shape[0];
                    tensor.bytes.chunks_mut(width).for_each(|row| row[width - width / ranks..].fill(0));
                }
            }
            Mistake::NoWindow => self.config()["sliding_window"] = json!(null),
            Mistake::NoRopeScaling => self.config()["rope_scaling"] = json!(null),
            Mistake::ZerosReadAsV1 => {
                self.config()["quantization_config"]["checkpoint_format"] = json!("gptq")
            }
        }
    }

    fn ending_in(&mut self, ends: &[&str]) -> impl Iterator<Item = &mut Tensor> {
        let named = self.tensors.iter_mut().filter(|(name, _)| ends.iter().any(|end| name.ends_with(end)));
        named.map(|(_, tensor)| tensor)
    }
}
