//! The named tables of host functions.

use super::{compute, files, kv, memory, planning, precision, tokenizer};
use rillet_abi::{self as abi, HostExtension};
use std::ffi::{CStr, c_char, c_void};

static DEVICE: abi::DeviceExtension = abi::DeviceExtension { capabilities: compute::capabilities };

static FILES: abi::FilesExtension = abi::FilesExtension {
    source_retain: files::source_retain,
    source_release: files::source_release,
    source_full_path: files::source_full_path,
    source_is_packed: files::source_is_packed,
    weights_metadata: files::weights_metadata,
};

static IDENTITY: abi::IdentityExtension = abi::IdentityExtension {
    weights_number: files::weights_number,
    weights_hash: files::weights_hash,
    model_identity: files::model_identity,
};

static KV: abi::KvExtension = abi::KvExtension { kv_bytes: kv::bytes };

static MEMORY: abi::MemoryExtension = abi::MemoryExtension {
    memory_room: planning::room,
    memory_reserve: planning::reserve,
    reservation_release: planning::reservation_release,
    reclaimable_register: planning::register,
    registration_release: planning::registration_release,
    weights_loaded_dtype: files::weights_loaded_dtype,
};

static OFFLOAD: abi::OffloadExtension = abi::OffloadExtension {
    parked_mark_idle: memory::parked_mark_idle,
    parked_create_reloadable: memory::parked_create::<true>,
    parked_offer: memory::parked_offer,
};

static PRECISION: abi::PrecisionExtension = abi::PrecisionExtension {
    int8_parts: precision::int8_parts,
    keeps_layer: precision::keeps_layer,
    compares_layers: precision::compares_layers,
    layer_error_add: precision::layer_error_add,
};
static TOKENIZER: abi::TokenizerExtension = abi::TokenizerExtension { tokenizer_encode_plain: tokenizer::encode_plain };

fn named<T: HostExtension>(table: &'static T) -> (&'static CStr, *const c_void) {
    (T::NAME, std::ptr::from_ref(table).cast())
}

pub unsafe extern "C" fn find(name: *const c_char) -> *const c_void {
    // SAFETY: the plugin keeps to the header, so a name that is not null is a string.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    let tables = [
        named(&DEVICE),
        named(&FILES),
        named(&IDENTITY),
        named(&KV),
        named(&MEMORY),
        named(&OFFLOAD),
        named(&PRECISION),
        named(&TOKENIZER),
    ];
    tables.into_iter().find(|(own, _)| Some(*own) == name).map_or(std::ptr::null(), |(_, table)| table)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_found_by_its_exact_name_alone() {
        // SAFETY: each name is null or a string.
        let table = |name: Option<&CStr>| unsafe { find(name.map_or(std::ptr::null(), CStr::as_ptr)) };
        assert_eq!(table(Some(c"rillet.memory/1")), (&raw const MEMORY).cast());
        assert!(
            [None, Some(c""), Some(c"rillet.memory"), Some(c"rillet.memory/2")]
                .into_iter()
                .all(|name| table(name).is_null())
        );
    }
}
