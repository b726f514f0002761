//! The functions that this library takes from the standard ABI's, and those that it exports.

use crate::arguments::{self, Side, rust_type};
use crate::table::{Area, Function, Parameter};

/// Other names of standard functions: those that MPI 3 removed, and MPICH's from before they were standard.
const ALIASES: [(&str, &str); 8] = [
    ("MPI_Address", "Get_address"),
    ("MPI_Errhandler_get", "Comm_get_errhandler"),
    ("MPI_Errhandler_set", "Comm_set_errhandler"),
    ("MPI_Type_hindexed", "Type_create_hindexed"),
    ("MPI_Type_hvector", "Type_create_hvector"),
    ("MPIX_Delete_error_class", "Remove_error_class"),
    ("MPIX_Delete_error_code", "Remove_error_code"),
    ("MPIX_Delete_error_string", "Remove_error_string"),
];

fn list(function: &Function, show: impl Fn(&Parameter) -> String) -> String {
    let items: Vec<String> = function.each_parameter().map(|it| show(&it)).collect();
    items.join(", ")
}

fn names(function: &Function) -> String {
    list(function, |it| format!("r#{}", it.name))
}

fn signature(function: &Function, side: Side) -> String {
    let parameters = list(function, |it| {
        format!("r#{}: {}", it.name, rust_type(it.c_type, it.depth, side))
    });
    let returns = rust_type(function.returns.as_deref().unwrap_or("int"), 0, side);
    format!("({parameters}) -> {returns}")
}

/// The call of the macro `import!`.
pub fn imports(standard: &[Area]) -> String {
    let functions = standard.iter().flat_map(|area| &area.functions);
    let import = |it: &Function| {
        format!(
            "{0} = \"PMPI_{0}\" {1};\n",
            it.name,
            signature(it, Side::Abi)
        )
    };
    format!(
        "with_private_imports! {{ {} }}",
        functions.map(import).collect::<String>()
    )
}

pub fn exports(standard: &[Area], own: &[Area]) -> String {
    let mut text = String::new();
    let mut written = Vec::new();
    for area in own {
        for function in &area.functions {
            let symbol = format!("{}{}", area.title, function.name);
            text += &export(&symbol, function, &own_body(area, function, &symbol));
            written.push(symbol);
        }
    }
    for area in standard {
        for function in &area.functions {
            let aliases = ALIASES.iter().filter(|alias| alias.1 == function.name);
            let symbols = aliases.map(|alias| alias.0.into());
            for symbol in symbols.chain([format!("MPI_{}", function.name)]) {
                if !written.contains(&symbol) {
                    text += &export(&symbol, function, &translation(area, function));
                }
            }
        }
    }
    text
}

/// Both names jump to one body, so a profiler that replaces the first can call the second.
fn export(symbol: &str, function: &Function, body: &str) -> String {
    let signature = signature(function, Side::Mpich);
    let names = names(function);
    format!(
        "#[inline(never)] extern \"C-unwind\" fn body_{symbol}{signature} {{ {body} }}\n\
         #[unsafe(no_mangle)] extern \"C-unwind\" fn {symbol}{signature} {{ body_{symbol}({names}) }}\n\
         #[unsafe(no_mangle)] extern \"C-unwind\" fn P{symbol}{signature} {{ body_{symbol}({names}) }}\n"
    )
}

fn own_body(area: &Area, function: &Function, symbol: &str) -> String {
    let Some(module) = &area.module else {
        return format!("ErrorCode::to_mpich(abi::refuse_extension(c{symbol:?}.into()))");
    };
    let case = function.case.as_deref().unwrap_or_default();
    let (name, names) = (&function.rust_name, names(function));
    format!("ErrorCode::to_mpich({module}::{name}::<{case}>({names}))")
}

fn translation(area: &Area, function: &Function) -> String {
    let name = &function.name;
    let arguments = match area.module.as_deref() {
        // MPICH's handles are ints already.
        Some("handle") => return format!("{} as _", names(function)),
        Some(_) => list(function, |it| arguments::translated(function, it)),
        // The error needs only the handles.
        None => list(function, |it| match (it.c_type, it.depth) {
            ("void", _) | (_, 0) => arguments::translated(function, it),
            (c_type, _) if c_type.contains("_function") => "0".into(),
            _ => "None.into()".into(),
        }),
    };
    match function.returns {
        Some(_) => format!("abi::{name}({arguments})"),
        None => format!("ErrorCode::to_mpich(abi::{name}({arguments}))"),
    }
}
