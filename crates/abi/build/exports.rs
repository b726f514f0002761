//! The exported functions. Each takes C's arguments, and passes them through `entry.rs` to its function in `api/`. So the
//! compiler holds that function against the header.

use crate::table::{self, Area, Form, Function};

struct Parameter {
    name: String,
    rust_type: String,
    /// Whether it is a communicator, a window or a file, whose handler gets the function's errors.
    has_handler: bool,
    /// Its part of the call of the Rust function, such as `(buf` or `tag.into()`.
    argument: String,
}

pub fn all(areas: &[Area]) -> String {
    areas.iter().map(export_area).collect()
}

fn export_area(area: &Area) -> String {
    let exports = area.functions.iter().map(|it| export(area, it));
    exports.collect()
}

/// Both names jump to one body, so a profiler that replaces the first can call the second. A C++ exception from
/// a callback unwinds through them to the program.
fn export(area: &Area, function: &Function) -> String {
    let name = &function.name;
    let parameters = parameters(function);
    let list = |show: fn(&Parameter) -> String| {
        let items: Vec<String> = parameters.iter().map(show).collect();
        items.join(", ")
    };
    let names = list(|it| it.name.clone());
    let declared = list(|it| format!("{}: {}", it.name, it.rust_type));
    let returns = rust_type(function.returns.as_deref().unwrap_or("int"), 0);
    let signature = format!("({declared}) -> {returns}");
    let body = body(area, function, &parameters);
    format!(
        "#[inline(never)] extern \"C-unwind\" fn {name}{signature} {{ {body} }}\n\
         #[unsafe(no_mangle)] extern \"C-unwind\" fn MPI_{name}{signature} {{ {name}({names}) }}\n\
         #[unsafe(no_mangle)] extern \"C-unwind\" fn PMPI_{name}{signature} {{ {name}({names}) }}\n"
    )
}

fn body(area: &Area, function: &Function, parameters: &[Parameter]) -> String {
    let name = format!("\"MPI_{}\"", function.name);
    let comm = parameters.iter().find(|it| it.has_handler);
    let comm = comm.map_or("COMM_NULL", |comm| &comm.name);
    let Some(module) = &area.module else {
        return format!("unsupported({name}, {comm}, {:?})", area.title);
    };
    let mut arguments: Vec<String> = parameters.iter().map(|it| it.argument.clone()).collect();
    match function.form {
        Some(Form::Blocking) => arguments.push("Now".into()),
        Some(Form::NonBlocking) => *arguments.last_mut().unwrap() = "Later(request)".into(),
        Some(Form::Persistent) => {
            arguments.truncate(arguments.len() - 2);
            arguments.push("later".into());
        }
        None => {}
    }
    let case = function.case.iter();
    arguments.extend(case.map(|case| format!("api::{module}::{case}")));
    let arguments = arguments.join(", ");
    let target = format!("api::{module}::{}", function.rust_name);
    if function.returns.is_some() {
        format!("{target}({arguments})")
    } else if function.is_anytime {
        format!("error_code({name}, {comm}, {target}({arguments}))")
    } else {
        let mut call = format!("{target}(mpi, {arguments})");
        if function.form == Some(Form::Persistent) {
            call = persistent(function, &call);
        }
        let cases = format!("Some(mpi) => {call}, None => shared({name}, move |mpi| {call})");
        format!("error_code({name}, {comm}, match Mpi::unshared({name}) {{ {cases} }})")
    }
}

/// What makes a request that will make `call` at each start.
fn persistent(function: &Function, call: &str) -> String {
    let keep = |parameter: table::Parameter| {
        let name = parameter.name;
        let (buffer, side) = match name {
            _ if function.name.starts_with("Reduce_scatter") => ("recvbuf", "Scattered"),
            _ if function.name.starts_with("Scatterv") => ("sendbuf", "Sent"),
            "sendcounts" | "sdispls" | "sendtypes" => ("sendbuf", "Sent"),
            _ => ("recvbuf", "Received"),
        };
        let copy = |how| format!("let {name} = collective.{how}({buffer}, {name}, Side::{side})?;");
        match (parameter.c_type, parameter.text.contains("[]")) {
            ("MPI_Datatype", true) => copy("copy_types"),
            (_, true) => copy("copy"),
            ("MPI_Datatype" | "MPI_Op", false) => format!("collective.keep({name});"),
            _ => String::new(),
        }
    };
    let root = function.each_parameter().filter(|it| it.name == "root");
    let kept: String = root
        .map(|_| "collective.set_root(root);".into())
        .chain(function.each_parameter().map(keep))
        .collect();
    format!(
        "Collective::new(mpi, comm, info).and_then(|mut collective| {{ \
         {kept} collective.issue(request, move |mpi, comm, later| {call}) }})"
    )
}

fn parameters(function: &Function) -> Vec<Parameter> {
    let mut is_in_group = false;
    let mut parameters = Vec::new();
    for table::Parameter {
        text,
        c_type,
        name,
        depth,
    } in function.each_parameter()
    {
        let name = format!("r#{name}");
        let argument = if text.starts_with('{') {
            is_in_group = true;
            format!("({name}")
        } else if text.ends_with('}') {
            is_in_group = false;
            format!("{name}).into()")
        } else if is_in_group {
            name.clone()
        } else {
            format!("{name}.into()")
        };
        parameters.push(Parameter {
            name,
            rust_type: rust_type(c_type, depth),
            has_handler: ["MPI_Comm", "MPI_Win", "MPI_File"].contains(&c_type) && depth == 0,
            argument,
        });
    }
    parameters
}

fn rust_type(c_type: &str, pointers: usize) -> String {
    let name = match (c_type, pointers) {
        ("void", 1) => "Address",
        ("MPI_User_function", 1) => "Option<Operator<c_int>>",
        ("MPI_User_function_c", 1) => "Option<Operator<i64>>",
        (
            "MPI_Comm_errhandler_function"
            | "MPI_Win_errhandler_function"
            | "MPI_File_errhandler_function",
            1,
        ) => "Option<ErrorHandler>",
        ("MPI_Grequest_query_function", 1) => "Option<QueryRequest>",
        ("MPI_Grequest_free_function", 1) => "Option<FreeRequest>",
        ("MPI_Grequest_cancel_function", 1) => "Option<CancelRequest>",
        (_, 1) if c_type.to_lowercase().contains("_copy_") => "Option<CopyAttribute>",
        (_, 1) if c_type.to_lowercase().contains("_delete_") => "Option<DeleteAttribute>",
        (_, 1..) => return format!("Pointer<{}>", rust_type(c_type, pointers - 1)),
        ("int" | "MPI_Fint" | "MPI_T_cb_safety", _) => "c_int",
        ("char", _) => "c_char",
        ("double", _) => "f64",
        ("MPI_Aint" | "MPI_Count" | "MPI_Offset", _) => "i64",
        ("MPI_Status", _) => "Status",
        // The rest are handles.
        _ => "usize",
    };
    name.into()
}
