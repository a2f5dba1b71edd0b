//! A stand-in cuBLAS, written from its manual and `cublas_api.h`. `ci/emulate` offers this library under its
//! name too. To a stream, a product is a kernel named `cublasGemmEx`.

use std::ffi::c_char;
use std::sync::{Arc, Mutex};

use everyarch_emulator_device::{
    AddressSpace, Arch, Code, Context, Counters, CublasFault, Error, Faults, Handles, Kernel, Result,
    forbid_during_capture, lock,
};
use half::{bf16, f16};

use super::context::current;
use super::stream::stream_of;
use super::{Out, put};

const NOT_INITIALIZED: Code = Code(1);
const INVALID_VALUE: Code = Code(7);
const EXECUTION_FAILED: Code = Code(13);
const NOT_SUPPORTED: Code = Code(15);

const NAME: &str = "cublasGemmEx";
const VERSION: [i32; 3] = [12, 2, 5];
const COMPUTE_32F: u32 = 68;
const GEMM_DEFAULT: i32 = -1;
const DISALLOW_REDUCED_PRECISION_REDUCTION: u32 = 16;

static SESSIONS: Handles<Session> = Handles::new("cuBLAS handle");

struct Session {
    context: Arc<Context>,
    settings: Mutex<Settings>,
}

#[derive(Clone, Copy, Default)]
struct Settings {
    stream: usize,
    workspace: Option<(u64, usize)>,
    reduces_in_f32: bool,
}

fn session(handle: usize) -> Result<Arc<Session>> {
    let session = SESSIONS.get(handle)?;
    match Arc::ptr_eq(&session.context, &current()?) {
        true => Ok(session),
        false => Err(Error::violation(NOT_INITIALIZED, "the handle is not the current context's")),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    F32,
    F16,
    Bf16,
}

impl Format {
    fn new(data_type: u32) -> Result<Self> {
        match data_type {
            0 => Ok(Self::F32),
            2 => Ok(Self::F16),
            14 => Ok(Self::Bf16),
            _ => Err(Error::violation(NOT_SUPPORTED, format!("data type {data_type} is not emulated"))),
        }
    }

    fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    fn decode(self, bytes: &[u8]) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
            Self::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
        }
    }

    fn encode(self, value: f32) -> Vec<u8> {
        match self {
            Self::F32 => value.to_le_bytes().into(),
            Self::F16 => f16::from_f32(value).to_le_bytes().into(),
            Self::Bf16 => bf16::from_f32(value).to_le_bytes().into(),
        }
    }
}

/// Column-major, as it is stored.
#[derive(Clone, Copy)]
struct Matrix {
    address: u64,
    format: Format,
    rows: usize,
    columns: usize,
    leading: usize,
}

impl Matrix {
    fn new(address: u64, data_type: u32, [rows, columns]: [i32; 2], leading: i32) -> Result<Self> {
        if rows < 0 || columns < 0 || leading < rows.max(1) {
            let cause = format!("a matrix of {rows} x {columns} has a leading dimension of {leading}");
            return Err(Error::violation(INVALID_VALUE, cause));
        }
        let [rows, columns, leading] = [rows, columns, leading].map(|size| size as usize);
        Ok(Self { address, format: Format::new(data_type)?, rows, columns, leading })
    }

    fn start_of(&self, column: usize) -> u64 {
        self.address + (column * self.leading * self.format.size()) as u64
    }

    fn read(&self, memory: &AddressSpace) -> Result<Vec<Vec<f32>>> {
        let column = |column| {
            let bytes = memory.read(self.start_of(column), self.rows * self.format.size())?;
            Ok(bytes.chunks(self.format.size()).map(|element| self.format.decode(element)).collect())
        };
        (0..self.columns).map(column).collect()
    }
}

/// `c = alpha * transpose(a) * b`
struct Product {
    alpha: f32,
    matrices: [Matrix; 3],
    settings: Settings,
}

impl Kernel for Product {
    fn name(&self) -> &str {
        NAME
    }

    fn run(&self, memory: &AddressSpace) -> Result<Counters> {
        if let Some((address, bytes)) = self.settings.workspace {
            memory.find(address, bytes).map_err(|why| Error::violation(Code::ILLEGAL_ADDRESS, why))?;
        }
        let [a, b, c] = self.matrices;
        let error = f32::from(Faults::get()?.corrupts_matrix_results_of(NAME));
        let (left, right) = (a.read(memory)?, b.read(memory)?);
        // K is always split in two, and the parts are rounded if the math mode allows it.
        let part = |x: &[f32], y: &[f32]| {
            let sum = self.alpha * x.iter().zip(y).map(|(x, y)| x * y).sum::<f32>();
            if self.settings.reduces_in_f32 { sum } else { c.format.decode(&c.format.encode(sum)) }
        };
        for (column, y) in right.iter().enumerate() {
            let middle = y.len() / 2;
            let element = |x: &Vec<f32>| part(&x[..middle], &y[..middle]) + part(&x[middle..], &y[middle..]);
            let bytes: Vec<_> = left.iter().flat_map(|x| c.format.encode(element(x) + error)).collect();
            memory.write(c.start_of(column), &bytes)?;
        }
        Ok(Counters::default())
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cublasGetStatusString(status: u32) -> *const c_char {
    match Code(status) {
        Code(0) => c"success",
        NOT_INITIALIZED => c"the library was not initialized",
        INVALID_VALUE => c"an unsupported value or parameter was passed to the function",
        EXECUTION_FAILED => c"the function failed to launch on the GPU",
        NOT_SUPPORTED => c"the requested functionality is not supported",
        _ => c"<unknown>",
    }
    .as_ptr()
}

driver_calls! {
    fn cublasGetProperty(kind: u32, value: Out<i32>) {
        let unknown = || Error::violation(INVALID_VALUE, format!("there is no property {kind}"));
        put(value, *VERSION.get(kind as usize).ok_or_else(unknown)?)
    }

    fn cublasCreate_v2(handle: Out<usize>) {
        forbid_during_capture()?;
        if Faults::get()?.cublas_has(CublasFault::Init) {
            return Err(Error::refusal(NOT_INITIALIZED));
        }
        put(handle, SESSIONS.insert(Session { context: current()?, settings: Mutex::default() }))
    }

    fn cublasDestroy_v2(handle: usize) {
        forbid_during_capture()?;
        session(handle)?.context.forbid_captures_on_card("cublasDestroy")?;
        SESSIONS.remove(handle).map(drop)
    }

    fn cublasSetStream_v2(handle: usize, stream: usize) {
        let session = session(handle)?;
        let mut settings = lock(&session.settings);
        (settings.stream, settings.workspace) = (stream, None);
        Ok(())
    }

    fn cublasSetWorkspace_v2(handle: usize, address: u64, bytes: usize) {
        if !address.is_multiple_of(256) {
            return Err(Error::violation(INVALID_VALUE, "the workspace is not aligned to 256 bytes"));
        }
        lock(&session(handle)?.settings).workspace = Some((address, bytes));
        Ok(())
    }

    fn cublasSetMathMode(handle: usize, mode: u32) {
        if mode & !DISALLOW_REDUCED_PRECISION_REDUCTION != 0 {
            return Err(Error::violation(INVALID_VALUE, format!("math mode {mode} is not emulated")));
        }
        lock(&session(handle)?.settings).reduces_in_f32 = mode != 0;
        Ok(())
    }

    fn cublasGemmEx(
        handle: usize, transa: u32, transb: u32, m: i32, n: i32, k: i32,
        alpha: Option<&f32>, a: u64, a_type: u32, lda: i32, b: u64, b_type: u32, ldb: i32,
        beta: Option<&f32>, c: u64, c_type: u32, ldc: i32, compute: u32, algorithm: i32,
    ) {
        let session = session(handle)?;
        let (Some(&alpha), Some(0.0), (1, 0), (COMPUTE_32F, GEMM_DEFAULT)) =
            (alpha, beta, (transa, transb), (compute, algorithm))
        else {
            let cause = "only the default algorithm for alpha * transpose(A) * B in f32 is emulated";
            return Err(Error::violation(NOT_SUPPORTED, cause));
        };
        let a = Matrix::new(a, a_type, [k, m], lda)?;
        let b = Matrix::new(b, b_type, [k, n], ldb)?;
        let c = Matrix::new(c, c_type, [m, n], ldc)?;
        let has_bf16 = matches!(session.context.gpu().card.arch, Arch::Sm(80..));
        let has_format = a.format != Format::Bf16 || has_bf16;
        if a.format != b.format || ![a.format, Format::F32].contains(&c.format) || !has_format {
            return Err(Error::violation(NOT_SUPPORTED, "the card has no product in these formats"));
        }
        let settings = *lock(&session.settings);
        let stream = stream_of(&session.context, settings.stream)?;
        if stream.is_capturing() && settings.workspace.is_none() {
            return Err(Error::violation(EXECUTION_FAILED, "with no workspace set, a captured product allocates"));
        }
        let faults = Faults::get()?;
        if faults.cublas_has(CublasFault::Refuse) {
            return Err(Error::refusal(NOT_SUPPORTED));
        }
        if faults.cublas_has(CublasFault::NoCapture) && stream.is_capturing() {
            return Err(Error::refusal(EXECUTION_FAILED));
        }
        stream.launch(Box::new(Product { alpha, matrices: [a, b, c], settings }))
    }
}
