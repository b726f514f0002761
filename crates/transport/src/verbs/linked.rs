//! libibverbs as the `verbs` feature links it, through `rdma-sys`. Without the feature it is loaded at run time.

use std::ffi::c_void;

use rmpi_verbs::Library;

macro_rules! addresses {
    (
        $($extent:ident $name:ident $fields:tt)*;
        $($constant:ident = $value:expr,)*;
        $($function:ident $arguments:tt -> $result:ty;)*;
        $(optional $newer:ident $newer_arguments:tt -> $newer_result:ty;)*
    ) => {
        fn address_of(name: &str) -> *mut c_void {
            match name {
                $(stringify!($function) => rdma_sys::$function as *mut c_void,)*
                $(stringify!($newer) => rdma_sys::$newer as *mut c_void,)*
                _ => std::ptr::null_mut(),
            }
        }
    };
}

rmpi_verbs::verbs_declarations!(addresses);

pub fn library() -> Result<Library, String> {
    // SAFETY: each address is that of the function of the same name.
    unsafe { Library::with(address_of) }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::process::Command;

    use rmpi_verbs::sys;

    fn field_size<S, F>(_: fn(&S) -> &F) -> usize {
        size_of::<F>()
    }

    /// Asserts that a function of `rdma-sys` takes and returns values of the sizes that rmpi has declared.
    macro_rules! check_function {
        ($function:ident($($argument:ident: $type:ty),*) -> $result:ty) => {{
            #[allow(non_camel_case_types, reason = "each type is named after its argument")]
            fn sizes<$($argument,)* R>(_: unsafe extern "C" fn($($argument),*) -> R) -> Vec<usize> {
                vec![$(size_of::<$argument>(),)* size_of::<R>()]
            }
            let declared = [$(size_of::<$type>(),)* size_of::<$result>()];
            assert_eq!(sizes(rdma_sys::$function), declared, stringify!($function));
        }};
    }

    macro_rules! check_field {
        ($name:ident, $field:ident, $theirs:ident $(, $unaliased:ident)?) => {
            assert_eq!(
                (
                    offset_of!(sys::$name, $field),
                    field_size(|it: &sys::$name| &it.$field)
                ),
                (
                    offset_of!(rdma_sys::$name, $theirs),
                    field_size(|it: &rdma_sys::$name| &it.$theirs)
                ),
                stringify!($name.$field)
            );
        };
    }

    /// Checks each declaration against `rdma-sys`, and gives what a C compiler must find true of the header.
    macro_rules! check {
        (
            $($extent:ident $name:ident {
                $($field:ident $(as $alias:ident)?: $type:ty $(| $unused:ident: $unused_type:ty)?,)*
            })*;
            $($constant:ident = $value:expr,)*;
            $($function:ident $arguments:tt -> $result:ty;)*;
            $(optional $newer:ident $newer_arguments:tt -> $newer_result:ty;)*
        ) => {{
            use std::ffi::*;
            use sys::*;
            let mut claims = Vec::new();
            $(
                let name = stringify!($name);
                if stringify!($extent) == "whole" {
                    assert_eq!(size_of::<$name>(), size_of::<rdma_sys::$name>(), "{name}");
                    claims.push((format!("sizeof(struct {name})"), size_of::<$name>()));
                }
                $(
                    check_field!($name, $field, $($alias,)? $field);
                    let field = stringify!($field);
                    claims.push((format!("offsetof(struct {name}, {field})"), offset_of!($name, $field)));
                    claims.push((format!("sizeof(((struct {name} *)0)->{field})"), size_of::<$type>()));
                )*
            )*
            $(claims.push((stringify!($constant).into(), $constant as usize));)*
            $(check_function!($function $arguments -> $result);)*
            $(check_function!($newer $newer_arguments -> $newer_result);)*
            claims
        }};
    }

    #[test]
    fn every_declaration_matches_rdma_sys_and_the_c_header() {
        let mut claims = rmpi_verbs::verbs_declarations!(check);
        for (field, offset) in [
            (
                "rdma.remote_addr",
                offset_of!(sys::ibv_send_rdma, remote_addr),
            ),
            ("rdma.rkey", offset_of!(sys::ibv_send_rdma, rkey)),
            ("ud.ah", offset_of!(sys::ibv_send_ud, ah)),
            ("ud.remote_qpn", offset_of!(sys::ibv_send_ud, remote_qpn)),
            ("ud.remote_qkey", offset_of!(sys::ibv_send_ud, remote_qkey)),
        ] {
            let place = format!("offsetof(struct ibv_send_wr, wr.{field})");
            claims.push((place, offset_of!(sys::ibv_send_wr, wr) + offset));
        }
        let mut source = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
        for (expression, value) in claims {
            source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
        }
        let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
        std::fs::write(&file, source).unwrap();
        let compiled = Command::new("cc")
            .arg("-fsyntax-only")
            .arg(file.path())
            .status();
        assert!(compiled.unwrap().success());
    }
}
