//! Translates the types of rdma-core's headers. Nothing is linked.

use std::env;
use std::error::Error;
use std::path::PathBuf;

use bindgen::{CodegenConfig, EnumVariation};

const LIBRARIES: [(&str, &str); 2] = [("libibverbs", "1.8.28"), ("librdmacm", "1.2.28")];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let mut builder = bindgen::builder()
        .header_contents("verbs.h", "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n")
        .with_codegen_config(CodegenConfig::TYPES)
        .allowlist_type("(ibv|rdma)_.*|verbs_context")
        // A newer kernel may report values that these headers lack, which a Rust enum cannot hold.
        .default_enum_style(EnumVariation::ModuleConsts)
        .bitfield_enum("ibv_(access_flags|qp_attr_mask|send_flags)")
        .derive_debug(false)
        .generate_comments(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new().rerun_on_header_files(false)));
    for (name, version) in LIBRARIES {
        let found =
            pkg_config::Config::new().cargo_metadata(false).atleast_version(version).probe(name);
        let library = found.unwrap_or_else(|error| {
            eprintln!(
                "The `verbs` feature needs the headers of {name}. Install libibverbs-dev, \
                 librdmacm-dev and libclang-dev, or set `default-features = false`.\n{error}"
            );
            std::process::exit(1)
        });
        builder = builder
            .clang_args(library.include_paths.iter().map(|it| format!("-I{}", it.display())));
    }
    let output = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo has not set OUT_DIR")?);
    Ok(builder.generate()?.write_to_file(output.join("types.rs"))?)
}
