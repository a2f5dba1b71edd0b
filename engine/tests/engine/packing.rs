//! Writes a matrix's tensors as AutoGPTQ's `pack` and AutoAWQ's `from_linear` do.

use safetensors::Dtype;

use crate::small::{Files, Pack, Random};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Layout {
    /// Zeros are stored less one.
    Gptq,
    /// As GPTQModel's `convert_gptq_v2_to_v1_format` leaves them: each word less a word of ones.
    GptqModel,
    GptqV2,
    Awq,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Format {
    pub(crate) layout: Layout,
    pub(crate) bits: usize,
    /// `usize::MAX` for one group.
    pub(crate) group: usize,
    /// The seed of the columns' order, under act-order.
    pub(crate) order: Option<u64>,
    pub(crate) has_g_idx: bool,
}

impl Pack for Format {
    fn pack(
        self,
        module: &str,
        [rows, columns]: [usize; 2],
        random: &mut Random,
        files: &mut Files,
    ) -> Vec<f32> {
        let (groups, levels, fields) = (columns.div_ceil(self.group), 1 << self.bits, 32 / self.bits);
        let mut g_idx: Vec<_> = (0..columns).map(|column| (column / self.group) as u32).collect();
        if let Some(mut order) = self.order.map(Random) {
            g_idx.sort_by_cached_key(|_| order.below(1 << 30));
        }
        let codes: Vec<_> = (0..columns * rows).map(|_| random.below(levels)).collect();
        let zeros: Vec<_> = (0..groups * rows).map(|_| random.below(levels)).collect();
        let unit = 2.0 / (levels as f32 * (columns as f32).sqrt());
        let scales: Vec<_> =
            (0..groups * rows).map(|_| half::f16::from_f32(unit * (1.0 + random.value() / 2.0))).collect();

        let word =
            |field: &dyn Fn(usize) -> u32| (0..fields).fold(0, |word, i| word | field(i) << (self.bits * i));
        let across = |values: &[u32]| -> Vec<u32> {
            let place = |i: usize| if self.layout == Layout::Awq { [0, 2, 4, 6, 1, 3, 5, 7][i] } else { i };
            let words = values.chunks(rows).flat_map(|row| row.chunks(fields));
            words.map(|values| word(&|i| values.get(place(i)).copied().unwrap_or(0))).collect()
        };
        let less = u32::from(self.layout == Layout::Gptq);
        let mut qzeros =
            across(&zeros.iter().map(|zero| (zero + levels - less) % levels).collect::<Vec<_>>());
        if self.layout == Layout::GptqModel {
            qzeros.iter_mut().for_each(|zeros| *zeros = zeros.wrapping_sub(word(&|_| 1)));
        }
        let (qweight, shape) = match self.layout {
            Layout::Awq => (across(&codes), [columns, rows.div_ceil(fields)]),
            Layout::Gptq | Layout::GptqModel | Layout::GptqV2 => {
                let down = |at: usize| word(&|i| codes[(at / rows * fields + i) * rows + at % rows]);
                ((0..columns / fields * rows).map(down).collect(), [columns / fields, rows])
            }
        };
        files.add(format!("{module}.qweight"), Dtype::I32, &shape, &qweight);
        files.add(format!("{module}.qzeros"), Dtype::I32, &[groups, rows.div_ceil(fields)], &qzeros);
        files.add(format!("{module}.scales"), Dtype::F16, &[groups, rows], &scales);
        files.add(format!("{module}.bias"), Dtype::F16, &[rows], &vec![0u16; rows]);
        if self.has_g_idx {
            files.add(format!("{module}.g_idx"), Dtype::I32, &[columns], &g_idx);
        }
        let value = |at: usize| {
            let (row, column) = (at / columns, at % columns);
            let group = g_idx[column] as usize * rows + row;
            (codes[column * rows + row] as f32 - zeros[group] as f32) * scales[group].to_f32()
        };
        (0..rows * columns).map(value).collect()
    }
}
