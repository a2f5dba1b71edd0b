//! cuBLAS, where it is installed. Names and numbers are those of `cublas_api.h`, in releases 12 and 13.

use std::ffi::{CStr, c_char, c_int};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use everyarch_backend_api::{DType, Error, ErrorKind, Result};
use everyarch_backend_gpu::{BlasLibrary, DevicePointer, Gemm, Handle, find_library, python_package_folders};

/// The library's file, or `off`.
const VARIABLE: &str = "EVERYARCH_CUBLAS";
/// Each release's file, and its folder in NVIDIA's wheel. 12 comes first, because it runs on every driver that
/// we do.
const RELEASES: [(&str, &str); 2] =
    [("libcublas.so.12", "nvidia/cublas/lib"), ("libcublas.so.13", "nvidia/cu13/lib")];

const SUCCESS: c_int = 0;
const OP_N: c_int = 0;
const OP_T: c_int = 1;
const COMPUTE_32F: c_int = 68;
const GEMM_DEFAULT: c_int = -1;
/// Without it, the parts of a split K may be added in the output's format, where f16 overflows.
const MATH_DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;

/// `cublasHandle_t` and `cudaStream_t`, which is the driver's stream: both are pointers.
type Opaque = usize;

type GemmEx = unsafe extern "C" fn(
    session: Opaque,
    transa: c_int,
    transb: c_int,
    m: c_int,
    n: c_int,
    k: c_int,
    alpha: &f32,
    a: DevicePointer,
    a_type: c_int,
    lda: c_int,
    b: DevicePointer,
    b_type: c_int,
    ldb: c_int,
    beta: &f32,
    c: DevicePointer,
    c_type: c_int,
    ldc: c_int,
    compute_type: c_int,
    algorithm: c_int,
) -> c_int;

/// The functions of a library that stays loaded.
pub(crate) struct Cublas {
    title: String,
    status_string: unsafe extern "C" fn(c_int) -> *const c_char,
    create: unsafe extern "C" fn(&mut Opaque) -> c_int,
    destroy: unsafe extern "C" fn(Opaque) -> c_int,
    set_stream: unsafe extern "C" fn(Opaque, Opaque) -> c_int,
    set_workspace: unsafe extern "C" fn(Opaque, DevicePointer, usize) -> c_int,
    set_math_mode: unsafe extern "C" fn(Opaque, c_int) -> c_int,
    gemm: GemmEx,
}

/// The `cudaDataType`.
fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F32 => 0,
        DType::F16 => 2,
        DType::BF16 => 14,
    }
}

impl Cublas {
    pub(crate) fn get() -> Option<&'static Self> {
        static LIBRARY: OnceLock<Option<Cublas>> = OnceLock::new();
        LIBRARY.get_or_init(|| find_library("cuBLAS", VARIABLE, Self::paths, Self::load)).as_ref()
    }

    fn paths() -> Vec<PathBuf> {
        let toolkit = std::env::var_os("CUDA_HOME").map_or("/usr/local/cuda".into(), PathBuf::from);
        let (packages, mut paths) = (python_package_folders(), vec![]);
        for (file, wheel) in RELEASES {
            paths.extend([file.into(), toolkit.join("lib64").join(file)]);
            paths.extend(packages.iter().map(|folder| folder.join(wheel).join(file)));
        }
        paths
    }

    fn load(path: &Path) -> std::result::Result<Self, libloading::Error> {
        // SAFETY: loading it runs only its own initialisers, and each type is that of cublas_api.h.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(path)?));
            let property =
                library.get::<unsafe extern "C" fn(c_int, &mut c_int) -> c_int>(b"cublasGetProperty")?;
            let [major, minor, patch] = [0, 1, 2].map(|kind| {
                let mut number = 0;
                property(kind, &mut number);
                number
            });
            Ok(Self {
                title: format!("cuBLAS {major}.{minor}.{patch}"),
                status_string: *library.get(b"cublasGetStatusString")?,
                create: *library.get(b"cublasCreate_v2")?,
                destroy: *library.get(b"cublasDestroy_v2")?,
                set_stream: *library.get(b"cublasSetStream_v2")?,
                set_workspace: *library.get(b"cublasSetWorkspace_v2")?,
                set_math_mode: *library.get(b"cublasSetMathMode")?,
                gemm: *library.get(b"cublasGemmEx")?,
            })
        }
    }

    fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: the function takes any number, and gives a static C string.
        let text = unsafe { CStr::from_ptr((self.status_string)(status)) }.to_string_lossy();
        Err(Error::new(ErrorKind::Device, format!("cuBLAS failed in {function}: {text} (error {status})"))
            .help(format!("set {VARIABLE}=off to do without it")))
    }
}

#[expect(
    clippy::undocumented_unsafe_blocks,
    reason = "each is one call, whose arguments are locals or are covered by the trait's contract"
)]
impl BlasLibrary for Cublas {
    fn title(&self) -> &str {
        &self.title
    }

    /// The session belongs to the context that is current, which is the card's primary one.
    unsafe fn open(&self) -> Result<Handle> {
        let mut session = 0;
        self.check("cublasCreate", unsafe { (self.create)(&mut session) }).map(|()| Handle(session))
    }

    unsafe fn bind(
        &self,
        session: Handle,
        stream: Handle,
        workspace: DevicePointer,
        bytes: usize,
    ) -> Result<()> {
        // Setting the stream resets the workspace, so it comes first.
        self.check("cublasSetStream", unsafe { (self.set_stream)(session.0, stream.0) })?;
        self.check("cublasSetWorkspace", unsafe { (self.set_workspace)(session.0, workspace, bytes) })?;
        let mode = MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        self.check("cublasSetMathMode", unsafe { (self.set_math_mode)(session.0, mode) })
    }

    unsafe fn close(&self, session: Handle) {
        unsafe { (self.destroy)(session.0) };
    }

    /// cuBLAS is column-major, so it sees each matrix transposed, and is asked for the output's transpose.
    unsafe fn multiply(&self, session: Handle, gemm: &Gemm) -> Result<()> {
        let [rows, columns, depth, out_stride] =
            [gemm.rows, gemm.columns, gemm.depth, gemm.out_stride].map(|size| size as c_int);
        let (format, out_format) = (data_type(gemm.dtype), data_type(gemm.out_dtype));
        let status = unsafe {
            (self.gemm)(
                session.0,
                OP_T,
                OP_N,
                columns,
                rows,
                depth,
                &gemm.scale,
                gemm.weight,
                format,
                depth,
                gemm.input,
                format,
                depth,
                &0.0,
                gemm.out,
                out_format,
                out_stride,
                COMPUTE_32F,
                GEMM_DEFAULT,
            )
        };
        self.check("cublasGemmEx", status)
    }
}
