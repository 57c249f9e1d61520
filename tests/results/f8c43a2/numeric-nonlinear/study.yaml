# All partners must summarise with the same version of this file, so agree on it first.
#
# unit      what every partner must convert the column to. Please fill these in.
# range     the values that are possible. A few beyond it are clipped; more stop `summary`.
# centre    a typical value, and scale a typical spread. Round numbers serve well.
# levels    the categories. Those of under 10 rows were not copied here, so add any that
#           are common elsewhere. For numbers that are codes, write levels in place of the range,
#           centre and scale.
# missing   codes that mean unknown in this column, beside blanks, NA and ?.
# positive  the outcome's levels that count as a case.
dictionary: 1
outcome:
  column: ill
  unit: ''
  range: [30, 70]
  centre: 53
  scale: 4
columns:
  age:
    unit: ''
    range: [10, 90]
    centre: 49
    scale: 9
    missing: [0]
  blood_level:
    unit: ''
    range: [1, 9]
    centre: 5
    scale: 1
    missing: [0]
  ward:
    levels: [east, west]
# Random features that let the model learn curves and interactions; up to 100. Each needs three
# more rows at every partner, and adds to what a summary tells of them.
nonlinear: 4
