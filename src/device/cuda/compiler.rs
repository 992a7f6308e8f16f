//! NVRTC: CUDA source to a card's own binary, which any driver of that CUDA major version loads.

use super::features::{Architecture, oldest_nvrtc};
use super::libraries::{NVRTC, dotted};
use rillet_base::ffi::c_string;
use rillet_base::{Result, bail, ensure, function_table};
use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};

type Program = *mut c_void;

function_table! {
    struct Nvrtc {
        fn nvrtcVersion(*mut i32, *mut i32) -> i32;
        fn nvrtcGetErrorString(i32) -> *const c_char;
        fn nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, i32, *const c_void, *const c_void) -> i32;
        fn nvrtcDestroyProgram(*mut Program) -> i32;
        fn nvrtcCompileProgram(Program, i32, *const *const c_char) -> i32;
        fn nvrtcGetProgramLogSize(Program, *mut usize) -> i32;
        fn nvrtcGetProgramLog(Program, *mut u8) -> i32;
        fn nvrtcGetCUBINSize(Program, *mut usize) -> i32;
        fn nvrtcGetCUBIN(Program, *mut u8) -> i32;
    }
}

pub struct Compiler {
    api: Nvrtc,
    target: String,
    /// The compiler's version and target. With the source and the options, they decide the binary.
    pub identity: String,
}

impl Compiler {
    pub fn new(architecture: Architecture) -> Result<Self> {
        // SAFETY: the symbols are NVRTC's.
        let api = unsafe { Nvrtc::resolve(|name| NVRTC.symbol(name)) }?;
        let (version @ [major, minor, _], number) = (NVRTC.version()?.unwrap_or_default(), architecture.own());
        let needed = oldest_nvrtc(number);
        ensure!(
            version >= needed,
            Unsupported,
            "sm_{number} needs NVRTC {} or later, and the one that was found is {}",
            dotted(needed),
            dotted(version)
        );
        let target = architecture.target();
        Ok(Self { api, identity: format!("nvrtc {major}.{minor} {target}"), target })
    }

    pub fn compile(&self, source: &CStr, options: &str) -> Result<Vec<u8>> {
        let options = [&self.target, "-std=c++17 -default-device", options];
        let options: Vec<_> = options.into_iter().flat_map(str::split_whitespace).map(c_string).collect();
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (api, mut program) = (&self.api, null_mut());
        // SAFETY: the strings outlive the calls, each buffer has the size that NVRTC asked for, and the program is
        // destroyed once.
        unsafe {
            let created =
                (api.nvrtcCreateProgram)(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null());
            ensure!(created == 0, Device, "NVRTC cannot start a program (code {created})");
            let status = (api.nvrtcCompileProgram)(program, pointers.len() as i32, pointers.as_ptr());
            let (measure, fetch) = match status {
                0 => (api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
                _ => (api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog),
            };
            let mut size = 0;
            measure(program, &mut size);
            let mut output = vec![0; size];
            fetch(program, output.as_mut_ptr());
            (api.nvrtcDestroyProgram)(&mut program);
            if status != 0 {
                let reason = CStr::from_ptr((api.nvrtcGetErrorString)(status)).to_string_lossy();
                let log = String::from_utf8_lossy(&output);
                bail!(Device, "{} failed with {reason}: {}", self.identity, log.trim_end_matches(['\0', '\n']));
            }
            Ok(output)
        }
    }
}
