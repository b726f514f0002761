//! Reads `functions.txt`, whose first lines explain its format, and expands each line to the functions it stands for.

/// A word for a type, and what it is in the ordinary and in the large-count form.
const WIDTHS: [(&str, &str, &str); 3] = [
    ("COUNT", "int", "MPI_Count"),
    ("DISP", "int", "MPI_Aint"),
    ("BYTES", "MPI_Aint", "MPI_Count"),
];

pub struct Area {
    pub title: String,
    /// Absent if the area is unsupported.
    pub module: Option<String>,
    pub functions: Vec<Function>,
}

#[derive(Clone)]
pub struct Function {
    /// Without "MPI_".
    pub name: String,
    /// Absent if it returns an error code.
    pub returns: Option<String>,
    /// C's parameters, with braces round those that reach Rust as one.
    pub parameters: String,
    pub is_anytime: bool,
    /// Absent unless it is a collective, which has all three.
    pub form: Option<Form>,
    pub rust_name: String,
    pub case: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Blocking,
    NonBlocking,
    Persistent,
}

/// One of a function's C parameters.
pub struct Parameter<'a> {
    /// As the table has it.
    pub text: &'a str,
    pub c_type: &'a str,
    pub name: &'a str,
    /// How many pointers and arrays lead to the type.
    pub depth: usize,
}

pub fn parse(table: &str) -> Vec<Area> {
    let mut areas: Vec<Area> = Vec::new();
    for line in table.lines() {
        if let Some((module, title)) = line.strip_prefix('[').and_then(|it| it.split_once("] ")) {
            areas.push(Area {
                title: title.into(),
                module: (module != "unsupported").then(|| module.into()),
                functions: Vec::new(),
            });
        } else if !line.is_empty() && !line.starts_with('#') {
            let function = Function::parse(line).unwrap_or_else(|| panic!("cannot read: {line}"));
            let area = areas.last_mut().expect("a heading comes first");
            let forms = function.forms().into_iter().flat_map(Function::widths);
            area.functions.extend(forms);
        }
    }
    areas
}

impl Function {
    fn parse(line: &str) -> Option<Self> {
        let (head, rest) = line.split_once('(')?;
        let (parameters, rest) = rest.split_once(')')?;
        let (returns, name) = head.rsplit_once(' ').unzip();
        let name = name.unwrap_or(head);
        let (flag, target) = rest.split_once(" = ").unwrap_or((rest, name));
        let (rust_name, case) = target.trim_end_matches(')').split_once('(').unzip();
        ["", " anytime", " nonblocking"]
            .contains(&flag)
            .then(|| Self {
                name: name.into(),
                returns: returns.map(String::from),
                parameters: parameters.into(),
                is_anytime: flag == " anytime",
                form: (flag == " nonblocking").then_some(Form::Blocking),
                rust_name: rust_name.unwrap_or(target).to_lowercase(),
                case: case.map(String::from),
            })
    }

    pub fn each_parameter(&self) -> impl Iterator<Item = Parameter<'_>> {
        let texts = self
            .parameters
            .split(", ")
            .filter(|text| !["", "..."].contains(text));
        texts.map(|text| {
            let mut words = text
                .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
                .filter(|word| !["", "const"].contains(word));
            Parameter {
                text,
                c_type: words.next().expect("a parameter has a type"),
                name: words.next().expect("a parameter has a name"),
                depth: text.matches('*').count() + text.matches("[]").count(),
            }
        })
    }

    fn forms(self) -> Vec<Self> {
        if self.form.is_none() {
            return vec![self];
        }
        let non_blocking = Self {
            name: format!("I{}", self.name.to_lowercase()),
            parameters: format!("{}, MPI_Request *request", self.parameters),
            form: Some(Form::NonBlocking),
            ..self.clone()
        };
        let persistent = Self {
            name: format!("{}_init", self.name),
            parameters: format!("{}, MPI_Info info, MPI_Request *request", self.parameters),
            form: Some(Form::Persistent),
            ..self.clone()
        };
        vec![self, non_blocking, persistent]
    }

    fn widths(self) -> Vec<Self> {
        let mut ordinary = self.clone();
        let mut large = self;
        for (word, ordinary_type, large_type) in WIDTHS {
            ordinary.parameters = ordinary.parameters.replace(word, ordinary_type);
            large.parameters = large.parameters.replace(word, large_type);
        }
        if large.parameters == ordinary.parameters {
            return vec![ordinary];
        }
        large.name += "_c";
        vec![ordinary, large]
    }
}
