//! The least work that an op must do: each operand moved once, and no padding.

use everyarch_backend_api::{Op, Program, Step, Work};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Cost {
    /// The op and its shape, which is the same in every layer.
    pub(super) name: String,
    pub(super) rows: usize,
    pub(crate) bytes: usize,
    /// Multiplications and additions that a matrix unit can do.
    pub(super) operations: usize,
}

impl Cost {
    pub(crate) fn of(op: &Op, program: &Program, step: &Step) -> Self {
        let work = Work::of(step, program.window());
        let (cost, rows) = (op.cost(program, &work), work.rows(program.shape(op.result()).rows) as usize);
        Self {
            name: op.label(program),
            rows,
            bytes: cost.bytes() as usize,
            operations: cost.operations as usize,
        }
    }
}

#[cfg(test)]
mod tests {
    use everyarch_backend_api::{
        DType, Encoding, KvFormat, KvGroup, Packing, Precision, ProgramBuilder, Rank, Rope, Rows, SlotId,
    };

    use super::*;

    #[test]
    fn a_product_reads_its_weights_once_and_attention_counts_only_visible_keys() {
        let p = ProgramBuilder::new(DType::BF16);
        let cache = p.kv_group(KvGroup::new(1, 4, 2, Rope::new(vec![1.0; 4])));
        let qkv = p.linear(p.input(Rows::Tokens, 10, Precision::Model), p.matrix(64, 10));
        let _ = p.attention(p.rope_and_cache(qkv, cache.layer(0)));
        let program = p.finish().unwrap();
        let mut step = Step::default();
        step.push_sequence(SlotId(0), 5, &[0; 3], []);
        let cost = |op: usize| Cost::of(&program.ops()[op], &program, &step);

        let bytes = 2 * (640 + 3 * 10 + 3 * 64);
        assert_eq!(cost(0), Cost { name: "Linear 64x10".into(), rows: 3, bytes, operations: 2 * 640 * 3 });
        assert_eq!(cost(2).operations, 4 * (6 + 7 + 8) * 32);
        assert_eq!(cost(2).bytes, 2 * (8 * 2 * 16 + 2 * 3 * 32));
    }

    #[test]
    fn packed_operands_count_as_stored_and_a_window_hides_older_keys() {
        let p = ProgramBuilder::for_rank(DType::F16, Rank { index: 0, count: 2 });
        let mut group = KvGroup::new(1, 4, 2, Rope::new(vec![1.0; 4]));
        (group.window, group.format) = (Some(4), KvFormat::Int8);
        let cache = p.kv_group(group);
        let input = p.gather_columns(p.input(Rows::Tokens, 50, Precision::Model), vec![0; 40]);
        let qkv = p.linear(input, p.encoded(64, 40, Encoding::Integer(Packing { bits: 4, group: 32 })));
        let attended = p.attention(p.rope_and_cache(qkv, cache.layer(0)));
        let _ = p.all_gather(p.all_reduce(p.full_linear(attended, p.matrix(10, 32))), 19);
        let program = p.finish().unwrap();
        let mut step = Step::default();
        step.push_sequence(SlotId(0), 5, &[0; 3], []);
        let costs: Vec<_> = program.ops().iter().map(|op| Cost::of(op, &program, &step)).collect();

        assert_eq!(costs[0].bytes, 4 * 40 + 2 * 2 * 3 * 40);
        // Each row has 20 bytes of codes, and two groups with a scale and half a byte of zero.
        let bytes = 64 * (20 + 5) + 2 * 3 * (40 + 64);
        assert_eq!(
            costs[1],
            Cost { name: "Linear 64x40 int4".into(), rows: 3, bytes, operations: 2 * 64 * 40 * 3 }
        );
        // A token has four heads of eight codes and a scale. Positions 5 to 7 see keys 2 to 7.
        assert_eq!(costs[2].bytes, 3 * (2 * 64 + 2 * 32 + 40));
        assert_eq!((costs[3].bytes, costs[3].operations), (6 * 40 + 2 * 2 * 3 * 32, 4 * 3 * 4 * 32));
        assert_eq!((costs[5].bytes, costs[6].bytes), (2 * 4 * 3 * 10, 4 * 3 * (10 + 19)));
    }
}
