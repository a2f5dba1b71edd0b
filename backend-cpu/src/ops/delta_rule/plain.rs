//! The plain form: the definition, one element at a time. It keeps a page in an order of its own.

use everyarch_backend_api::StateGroup;
use everyarch_backend_api::ops::DeltaRule;

use super::Layer;

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub(super) fn advance(layer: &Layer<'_>, task: usize) {
    let ((sequence, head), &StateGroup { key_size, value_size, taps, .. }) =
        (layer.locate(task), layer.group);
    // SAFETY: this is the task's one call.
    let (page, source) = unsafe { layer.pages(task) };
    source.fill(0, page);
    // A row for each element of a value, and then each channel's last inputs.
    let (matrix, history) = page.as_flattened_mut().split_at_mut(key_size * value_size);
    for row in sequence.rows.clone() {
        let mut convolved = [0.0; 3 * StateGroup::MAX_HEAD_SIZE];
        let channels = layer.runs(head).into_iter().flat_map(|(first, size)| first..first + size);
        for (index, channel) in channels.enumerate() {
            let (weights, input) = (&layer.convolution[channel * taps..][..taps], layer.row(row)[channel]);
            let past = &mut history[index * (taps - 1)..][..taps - 1];
            let sum = dot(weights, past) + weights[taps - 1] * input;
            convolved[index] = sum / (1.0 + (-sum).exp());
            if let Some(oldest) = past.first_mut() {
                *oldest = input;
                past.rotate_left(1);
            }
        }
        for (unit, factor) in convolved.chunks_mut(key_size).zip([key_size as f32, 1.0]) {
            let length = ((dot(unit, unit) + DeltaRule::LENGTH_EPSILON) * factor).sqrt();
            unit.iter_mut().for_each(|x| *x /= length);
        }
        let (query, key, value) =
            (&convolved[..key_size], &convolved[key_size..2 * key_size], &convolved[2 * key_size..]);

        // SAFETY: the row is the task's, and comes once.
        let ([decay, rate], out) = (layer.decay_and_rate(row, head), unsafe { layer.out(row, head) });
        for ((state, value), out) in matrix.chunks_mut(key_size).zip(value).zip(&mut *out) {
            let change = rate * (value - decay * dot(state, key));
            state.iter_mut().zip(key).for_each(|(x, key)| *x = decay * *x + change * key);
            *out = dot(state, query);
        }
        let scale = (dot(out, out) / value_size as f32 + layer.epsilon).sqrt().recip();
        for ((out, gain), &z) in out.iter_mut().zip(layer.gain).zip(layer.z(row, head)) {
            *out *= scale * gain * layer.gate.reference(z.into()) as f32;
        }
    }
}
