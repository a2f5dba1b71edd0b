//! Queries, keys and values that make a fault in attention show.

use crate::conformance::data::{Format, Random, Synthetic};
use crate::ops::{RopeStoreKv, attend, rotate};
use crate::{BLOCK_TOKENS, KvGroup, Op, Rope};

/// In [`partly_still`], one pair in this many does not turn.
const STILL_EVERY: usize = 3;

/// A rotation that leaves some elements exact, so that they can set a key's int8 scale.
pub(super) fn partly_still(mut rope: Rope) -> Rope {
    rope.frequencies.iter_mut().step_by(STILL_EVERY).for_each(|frequency| *frequency = 0.0);
    rope
}

/// One sequence's rows of `qkv` in one layer.
pub(super) struct Stream {
    pub(super) given: Vec<Vec<f32>>,
    /// Their queries, keys and values, as attention meets them.
    pub(super) turned: Vec<[Vec<f32>; 3]>,
}

impl Stream {
    pub(super) fn attend(
        &self,
        group: &KvGroup,
        position: usize,
        head: usize,
        sink: Option<f32>,
    ) -> Vec<f32> {
        let (&KvGroup { key_size, value_size, .. }, own) = (group, head / (group.heads / group.kv_heads));
        let rows = self.turned[group.kind().first_key(position)..=position].iter();
        let seen = rows.map(|[_, keys, values]| {
            (&keys[own * key_size..][..key_size], &values[own * value_size..][..value_size])
        });
        attend(
            group,
            &self.turned[position][0][head * key_size..][..key_size],
            sink,
            &seen.collect::<Vec<_>>(),
        )
    }
}

pub(super) struct Recipe<'a> {
    pub(super) group: &'a KvGroup,
    pub(super) format: Format,
    pub(super) op: RopeStoreKv,
    pub(super) weights: &'a Synthetic,
    pub(super) long_rope: bool,
    /// Scores pass 100.
    pub(super) steep: bool,
    /// Keys and values leave an int8 cache no choice of scale or code. The rotation is [`partly_still`].
    pub(super) on_grid: bool,
}

impl Recipe<'_> {
    /// Each query head is aimed at one key, which takes about half of its attention.
    pub(super) fn stream(&self, length: usize, mut random: Random) -> Stream {
        let KvGroup { heads, kv_heads, key_size: size, ref rope, .. } = *self.group;
        let turns: Vec<Vec<_>> =
            (0..length).map(|position| rope.turns(position, self.long_rope).collect()).collect();
        let gains: Vec<_> =
            Op::from(self.op).weights().into_iter().map(|id| (id, self.weights.row(id, 0))).collect();
        let gain = |id| gains.iter().find(|gain| gain.0 == id).expect("it is the op's").1.clone();
        let rotated = |rows: &[Vec<f32>]| -> Vec<_> {
            let turned = |(position, row): (_, &Vec<_>)| {
                self.op.turned(self.group, row, (position, self.long_rope), gain)
            };
            rows.iter().enumerate().map(turned).collect()
        };
        // Scores keep their usual size, whatever they are scaled by.
        let unscale = (1.0 / (size as f32).sqrt()) / self.group.score_scale;
        let mut given: Vec<_> = turns.iter().map(|turns| self.row(turns, &mut random)).collect();
        let turned = rotated(&given);

        for (position, row) in given.iter_mut().enumerate() {
            // The query and the key each take the magnitude twice: here, and on the device.
            let shrink = rope.magnitude.powi(4);
            let back: Vec<_> =
                turns[position].iter().map(|&[cos, sin]| [cos / shrink, -sin / shrink]).collect();
            // The keys of a tiny head differ so much in length that a full aim would give some a
            // score whose rounding alone passes the tolerance.
            let seen = (position + 1 - self.group.kind().first_key(position)) as f32;
            let score = if self.steep { 120.0 } else { (1.0 + seen.ln()).min(size as f32 / 2.0) };
            for (head, query) in row.chunks_exact_mut(size).take(heads).enumerate() {
                let target = self.target(position, length, &mut random);
                let mut key = turned[target][1][head / (heads / kv_heads) * size..][..size].to_vec();
                rotate(&mut key, size, &back);
                for (query, key) in query.iter_mut().zip(key) {
                    *query = self.format.exact((*query + key * score / (size as f32).sqrt()) * unscale);
                }
            }
            if self.op.norms.is_some() {
                // Ordinary heads, heads whose squares pass f16's range, and heads where epsilon decides.
                for (index, head) in row.chunks_exact_mut(size).take(heads + kv_heads).enumerate() {
                    let factor = [1.0, 512.0, 1.0 / 512.0][(position + index) % 3];
                    head.iter_mut().for_each(|value| *value = self.format.exact(*value * factor));
                }
            }
        }
        Stream { turned: rotated(&given), given }
    }

    /// Mostly a key that an error of one would lose, or one beside those seen, which the mask must hide.
    fn target(&self, position: usize, length: usize, random: &mut Random) -> usize {
        let first = self.group.kind().first_key(position);
        let anywhere = first + random.below(position + 1 - first);
        match random.below(if first == 0 { 8 } else { 12 }) {
            0 | 1 => position,
            2 if !self.steep => (position + 1).min(length - 1),
            3 | 8 => first,
            4 => (anywhere / BLOCK_TOKENS * BLOCK_TOKENS).max(first),
            5 => (anywhere | (BLOCK_TOKENS - 1)).min(position),
            9.. if !self.steep => first - 1,
            _ => anywhere,
        }
    }

    fn row(&self, turns: &[[f32; 2]], random: &mut Random) -> Vec<f32> {
        let KvGroup { heads, kv_heads, key_size: size, .. } = *self.group;
        if !self.on_grid {
            return random.values(self.op.heads.width(self.group), 1.0, self.format);
        }
        let mut row = random.values(heads * size, 1.0, self.format);
        for _ in 0..kv_heads {
            row.extend(self.head_on_grid(turns, STILL_EVERY, random));
        }
        for _ in 0..kv_heads {
            row.extend(self.head_on_grid(&vec![[1.0, 0.0]; size / 2], 1, random));
        }
        row
    }

    /// One element, in a pair that does not turn, is 127 times a power of two. No other is as large, or
    /// near the middle between two multiples. A few heads are all zeros.
    fn head_on_grid(&self, turns: &[[f32; 2]], still_every: usize, random: &mut Random) -> Vec<f32> {
        let (pairs, scale) = (turns.len(), [1.0 / 64.0, 1.0 / 32.0][random.below(2)]);
        let mut head = vec![0.0; 2 * pairs];
        if random.below(24) == 0 {
            return head;
        }
        let is_clear = |value: &f32| ((value / scale).abs().fract() - 0.5).abs() > 0.02;
        for (pair, &turn) in turns.iter().enumerate() {
            loop {
                // However they turn, these stay below 127/64.
                let mut values = random.values(2, 0.8, self.format);
                (head[pair], head[pair + pairs]) = (values[0], values[1]);
                rotate(&mut values, 2, &[turn]);
                if values.iter().all(is_clear) {
                    break;
                }
            }
        }
        let place = random.below(pairs) / still_every * still_every + random.below(2) * pairs;
        head[place] = [127.0, -127.0][random.below(2)] * scale;
        head
    }
}
