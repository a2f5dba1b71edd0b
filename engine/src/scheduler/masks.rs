//! Draws that need a grammar's mask. If one is late, the device keeps the logits, and a step that runs no layer
//! draws from them later. So no row runs twice, which a recurrent state could not bear.

use everyarch_backend_api::{SlotId, Step};

use super::{RequestId, Scheduler};

/// A draw of the newest step that needs a grammar's mask.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GuidedDraw {
    pub(crate) id: RequestId,
    /// Its index in [`Step::outputs`].
    pub(crate) output: usize,
    pub(super) slot: SlotId,
}

impl Scheduler {
    /// The draws of the step that was just planned which need masks, in order.
    pub(crate) fn guided_draws(&self) -> &[GuidedDraw] {
        &self.guided
    }

    /// Puts off the [guided draws](Self::guided_draws) with these outputs, whose masks are late. Their step
    /// must be the only one in flight.
    pub(crate) fn hold(&mut self, outputs: &[usize]) {
        for draw in self.guided.iter().filter(|draw| outputs.binary_search(&draw.output).is_ok()) {
            assert_eq!(self.flights.len(), 1);
            self.slots[draw.slot].hold();
            self.may_hold_logits = true;
        }
    }

    /// Fills `step` with the draws that were put off and have their masks now. Returns whether there are any.
    pub(super) fn plan_redraws(
        &mut self,
        step: &mut Step,
        has_mask: &mut dyn FnMut(RequestId) -> bool,
    ) -> bool {
        if !std::mem::take(&mut self.may_hold_logits) {
            return false;
        }
        for index in 0..self.slots.order().len() {
            let slot = self.slots.order()[index];
            let running = &mut self.slots[slot];
            if running.waits_for_mask() && has_mask(running.progress.id) {
                self.guided.push(GuidedDraw { id: running.progress.id, output: step.outputs.len(), slot });
                self.shares.push_back(running.plan_redraw(slot, step));
            }
            self.may_hold_logits |= running.waits_for_mask();
        }
        !step.outputs.is_empty()
    }
}
