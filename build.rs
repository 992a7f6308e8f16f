fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        // The ABI never breaks, so this number never changes.
        println!("cargo:rustc-cdylib-link-arg=-Wl,-soname,librillet.so.1");
        // Our threads end a moment after their runtime, and plugins keep the host table, so `dlclose` must not unmap it.
        println!("cargo:rustc-cdylib-link-arg=-Wl,-z,nodelete");
    }
}
